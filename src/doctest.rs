//! The hidden lines of the documented examples that run inside a block.

/// Opens a block whose inputs are ones of the given shapes, in f32 unless they name `u32` or `u8`. The reader sees
/// a comment that lists them. An example that has declared layers names its `parameters;` first.
macro_rules! in_block {
    (@maker) => { "floats" };
    (@maker u32) => { "ids" };
    (@maker u8) => { "bytes" };
    (@shown $name:ident: $($dtype:ident)? [$($dims:tt)*] $(, $($rest:tt)+)?) => {
        concat!(
            stringify!($name), ": ", $(stringify!($dtype), " ",)? "[", stringify!($($dims)*), "]"
            $(, ", ", in_block!(@shown $($rest)+))?
        )
    };
    ($name:ident: $($rest:tt)+) => { in_block!(Parameters::new(); $name: $($rest)+) };
    ($parameters:expr; $($name:ident: $($dtype:ident)? [$($dims:tt)*]),+) => {
        concat!(
            "# mod example { include!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/tests/library/doctest.rs\")); }\n",
            "# use example::*;\n",
            "# let inputs = [", $(in_block!(@maker $($dtype)?), "(&[", stringify!($($dims)*), "]), ",)+ "];\n",
            "# run(", stringify!($parameters), ", inputs, move |cx, [", $(stringify!($name), ", ",)+ "]| {\n",
            "// In a block, with ", in_block!(@shown $($name: $($dtype)? [$($dims)*]),+)
        )
    };
}

/// Closes what `in_block` has opened.
macro_rules! end_block {
    () => {
        "# Ok(()) })?;\n# Ok::<(), Error>(())"
    };
}
