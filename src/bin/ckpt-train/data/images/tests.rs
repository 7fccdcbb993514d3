use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use proptest::prelude::*;

use super::*;
use crate::data::testing::{Folder, damage, seeded};
use crate::data::{Allowance, Data};

const SETTINGS: &str = "data.kind=images data.train=@t data.image_size=1 data.shuffle=false";
const QUARTERS: [[u8; 3]; 4] = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255; 3]];

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn quarters(height: u32, width: u32) -> DynamicImage {
    RgbImage::from_fn(width, height, |x, y| Rgb(QUARTERS[(2 * (2 * y / height) + 2 * x / width) as usize]))
        .into()
}

/// The same four quarters, in every colour form.
fn forms() -> Vec<Vec<u8>> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    let image = quarters(16, 32);
    let mut files = [Jpeg, Png, Bmp, Gif, Tiff, WebP].map(|format| encoded(image.clone(), format)).to_vec();
    files.extend([encoded(image.to_rgba16(), Png), encoded(image.to_rgb32f(), Tiff)]);
    files.push([&files[0][..], b"a video follows the picture"].concat());
    let fixtures: [&[u8]; 7] = [
        include_bytes!("fixtures/progressive.jpg"),
        include_bytes!("fixtures/cmyk.jpg"),
        include_bytes!("fixtures/cmyk.tif"),
        include_bytes!("fixtures/palette.png"),
        include_bytes!("fixtures/lossy.webp"),
        include_bytes!("fixtures/turned.jpg"),
        include_bytes!("fixtures/turned.png"),
    ];
    files.extend(fixtures.map(<[u8]>::to_vec));
    files
}

fn load(bytes: &[u8], height: usize, width: usize) -> Result<Vec<u8>> {
    let folder = Folder::new().with("image.txt", bytes);
    load_image_within(&folder.path("image.txt"), [height, width], Framing::STRETCH, Bytes::new(u64::MAX))
}

fn assert_quarters(bytes: &[u8]) {
    let pixels = load(bytes, 8, 12).unwrap();
    for (colour, (y, x)) in QUARTERS.iter().zip([(1, 2), (1, 9), (6, 2), (6, 9)]) {
        let seen = &pixels[3 * (y * 12 + x)..][..3];
        assert!(seen.iter().zip(colour).all(|(a, b)| a.abs_diff(*b) < 16), "{seen:?} for {colour:?}");
    }
}

/// A PNG of one shade, by which a test knows it in a batch.
fn shade(value: u8) -> Vec<u8> {
    encoded(RgbImage::from_pixel(9, 7, Rgb([value; 3])), ImageFormat::Png)
}

/// A folder of such PNGs.
fn shaded(files: &[(&str, u8)]) -> Folder {
    files.iter().fold(Folder::new(), |folder, &(name, value)| folder.with(name, shade(value)))
}

/// Each image's shade and class.
fn contents(values: Vec<Vec<u32>>) -> Vec<(u32, u32)> {
    let [pixels, labels] = values.try_into().unwrap();
    assert_eq!(pixels.len(), 3 * labels.len());
    pixels.into_iter().step_by(3).zip(labels).collect()
}

fn class_names(data: &Data) -> Vec<String> {
    (0..data.labels().sizes()[0]).map(|class| data.labels().class_name(class)).collect()
}

#[test]
fn every_colour_form_gives_the_same_upright_picture() {
    forms().iter().for_each(|bytes| assert_quarters(bytes));
}

#[test]
fn grey_fills_three_channels_and_transparency_shows_white() {
    let grey = DynamicImage::from(RgbImage::from_fn(2, 1, |x, _| Rgb([100 + 50 * x as u8; 3])));
    let forms: [DynamicImage; 4] = [
        grey.to_luma8().into(),
        grey.to_luma16().into(),
        grey.to_luma_alpha8().into(),
        grey.to_luma_alpha16().into(),
    ];
    for form in forms {
        assert_eq!(load(&encoded(form, ImageFormat::Png), 1, 2).unwrap(), [100, 100, 100, 150, 150, 150]);
    }
    for side in [1, 64] {
        let jpeg = encoded(image::GrayImage::from_pixel(side, side, [100].into()), ImageFormat::Jpeg);
        assert_eq!(load(&jpeg, 1, 1).unwrap(), [100; 3]);
    }
    let faint = RgbaImage::from_fn(2, 1, |x, _| Rgba([0, 0, 255, 51 * x as u8]));
    assert_eq!(load(&encoded(faint, ImageFormat::Png), 1, 2).unwrap(), [255, 255, 255, 204, 204, 255]);
}

#[test]
fn a_large_jpeg_takes_less_memory_than_its_pixels() {
    let bytes = encoded(quarters(1500, 1400), ImageFormat::Jpeg);
    assert_quarters(&bytes);
    let needed = image_loading_bytes(&Folder::new().with("a", bytes).path("a"), [8, 12]).unwrap();
    assert!(needed.get() < 1500 * 1400, "{needed}");
}

#[test]
fn an_image_over_the_limit_is_refused_from_its_header() {
    let mut bytes = encoded(quarters(2, 2), ImageFormat::Bmp);
    bytes[18..26].copy_from_slice([30_000_u32.to_le_bytes(); 2].as_flattened());
    assert!(load(&bytes, 1, 1).unwrap_err().to_string().contains("it is 30000x30000"));
    let strip = encoded(quarters(1, 70_000), ImageFormat::Png);
    assert!(load(&strip, 1, 1).unwrap_err().to_string().contains("it is 70000x1"));
}

#[test]
fn a_folder_as_people_have_it_gives_just_its_images() {
    let folder = Folder::new()
        .with("t/猫/no extension", shade(4))
        .with("t/cafe\u{301}/b.JPG", shade(2))
        .with("t/cafe\u{301}/a/deeper/фото.png", shade(1))
        .with("t/café/c.png", shade(3))
        .with("t/café/notes.txt", "stray")
        .with("t/café/._c.png", "resource fork")
        .with("t/café/.thumbnails/c.png", shade(9))
        .with("t/.git/c.png", shade(9))
        .with("t/__MACOSX/c.png", shade(9))
        .with("t/empty/Thumbs.db", "stray")
        .with("t/cover.png", shade(9));
    std::os::unix::fs::symlink(folder.path("t"), folder.path("t/猫/loop")).unwrap();
    let data = folder.open(SETTINGS).unwrap();
    assert_eq!(class_names(&data), ["café", "猫"]);
    assert_eq!(contents(data.train_values(0)), [(1, 0), (2, 0), (3, 0), (4, 1)]);
    data.assert_notices(&[
        "2 files of another kind",
        "1 image outside",
        "1 subfolder with no image",
        "loop: skipped",
    ]);
}

#[test]
fn images_with_bad_headers_are_named_skipped_and_counted() {
    let jpeg = encoded(quarters(64, 64), ImageFormat::Jpeg);
    let folder = shaded(&[("t/a/1.png", 1), ("t/b/2.png", 2)])
        .with("t/a/cut.jpg", &jpeg[..jpeg.len() - 40])
        .with("t/a/empty.png", "");
    let data = folder.open(SETTINGS).unwrap();
    assert_eq!(contents(data.train_values(0)), [(1, 0), (2, 1)]);
    data.assert_notices(&[
        "cut.jpg: skipped: it is truncated",
        "empty.png: skipped",
        "skipped 2 unreadable images",
    ]);
}

#[test]
fn an_image_that_fails_late_is_replaced_in_training_and_left_out_of_validation() {
    let whole = shade(2);
    let folder = shaded(&[("t/a/1.png", 1), ("t/b/3.png", 3), ("t/b/4.png", 4)])
        .with("t/a/2.png", &whole[..whole.len() - 30]);
    let data = folder.open(&format!("{SETTINGS} data.batch_size=2 data.validation=@t")).unwrap();
    for step in [0, 2] {
        assert_eq!(contents(data.train_values(step)), [(1, 0), (3, 1)]);
    }
    let notices = data.notices();
    assert!(matches!(&notices[..], [only] if only.contains("2.png: skipped")), "{notices:?}");
    assert_eq!(contents(data.validation_values(0)), [(1, 0)]);

    std::fs::remove_file(folder.path("t/b/4.png")).unwrap();
    assert!(matches!(data.train_batch(1), Err(Error::Io { .. })));
}

#[test]
fn a_batch_is_the_same_on_any_number_of_threads() {
    let file = |row: u32| encoded(quarters(8 + row, 30 - row), ImageFormat::Png);
    let folder = (0..12).fold(Folder::new(), |folder, row| {
        let bytes = file(row);
        folder.with(
            &format!("t/{}/{row}.png", row % 2),
            &bytes[..bytes.len() - if row % 5 == 1 { 30 } else { 0 }],
        )
    });
    let [one, several] = [1, 4].map(|threads| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let data =
                folder.open(&format!("{SETTINGS} data.image_size=6 data.batch_size=7 data.augment=true"));
            data.unwrap().train_values(0)
        })
    });
    assert!(one == several && one[1].len() == 7);
}

#[test]
fn classes_are_matched_by_name_with_validation_and_with_a_checkpoint() {
    let folder = shaded(&[("t/a/1.png", 1), ("t/b/2.png", 2), ("v/b/3.png", 3), ("w/c/4.png", 4)]);
    let data = folder.open(&format!("{SETTINGS} data.validation=@v model.classes=3")).unwrap();
    assert_eq!(contents(data.validation_values(0)), [(3, 1)]);
    assert_eq!(class_names(&data), ["a", "b", "2"]);
    folder
        .refuses(&format!("{SETTINGS} data.validation=@w"), "w: the training folder has no class called `c`");
    folder.refuses(&format!("{SETTINGS} model.classes=1"), "t: it has 2 classes, which is more than 1");

    let saved = Labels::Classes { count: 3, names: ["b", "z", "a"].map(String::from).into() };
    assert_eq!(contents(folder.reopen(SETTINGS, Some(saved)).unwrap().train_values(0)), [(1, 2), (2, 0)]);
}

#[test]
fn a_folder_at_the_wrong_level_is_refused() {
    Folder::new().refuses(SETTINGS, "t: No such file");
    shaded(&[("t/1.png", 1)]).refuses(SETTINGS, "one subfolder of images per class");
    shaded(&[("t/train/a/1.png", 1), ("t/val/a/2.png", 2)]).refuses(SETTINGS, "splits, not classes");
}

#[test]
fn one_class_or_one_class_in_two_folders_is_refused() {
    let folder = Folder::new().with("t/cat/1.png", shade(1));
    folder.refuses(SETTINGS, "t: every example is of the class `cat`");
    let folder = folder.with("t/Cat/2.png", shade(2));
    // Where the file system tells the two apart.
    if !folder.path("t/cat/2.png").exists() {
        folder.refuses(SETTINGS, "`Cat` and `cat` differ only in case");
    }
}

#[test]
fn a_damaged_image_is_refused_or_gives_a_whole_picture() {
    let forms = forms();
    proptest!(seeded(), |(form in 0..forms.len(), damage in damage())| {
        let mut bytes = forms[form].clone();
        damage.apply(&mut bytes);
        match load(&bytes, 3, 2) {
            Ok(pixels) => prop_assert_eq!(pixels.len(), 18),
            Err(error) => prop_assert!(matches!(error, Error::Input(_)), "{}", error),
        }
    });
}

#[test]
fn an_image_that_grows_past_its_room_is_skipped_by_name() {
    let small = encoded(quarters(4, 4), ImageFormat::Png);
    let folder =
        ["t/a/0", "t/a/1", "t/b/2"].into_iter().fold(Folder::new(), |folder, name| folder.with(name, &small));
    let data = folder.open(SETTINGS).unwrap();
    let _folder = folder.with("t/a/1", encoded(quarters(600, 600), ImageFormat::Jpeg));
    assert_eq!(data.train_values(0)[1], [0, 1]);
    data.assert_notices(&["1: skipped: it has changed"]);
}

#[test]
fn a_folder_that_passes_the_allowance_is_measured_as_if_it_had_been_listed() {
    let image = encoded(quarters(2, 2), ImageFormat::Bmp);
    let folder = (0..60)
        .fold(Folder::new(), |folder, number| folder.with(&format!("t/{}/{number}", number / 2), &image));
    let config = folder.config("data.kind=images data.train=@t");
    let [listed, measured] = [Allowance::UNLIMITED, Allowance::of(Bytes::new(5000))]
        .map(|allowance| Data::open_within(&config, allowance).unwrap());
    let figures = |data: &Data| (data.task(), data.examples(), data.opening_bytes(), data.resident_bytes(8));
    assert_eq!(figures(&measured), figures(&listed));
    assert!(listed.train_batch(0).is_ok() && matches!(measured.train_batch(0), Err(Error::Budget(_))));
}
