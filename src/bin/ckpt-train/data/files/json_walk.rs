//! Walks through JSON without keeping any of it.

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// What a walk meets. Each value gives `Value` first, and then whichever of the others it has.
pub(crate) enum Event<'a> {
    Value,
    Text(&'a str),
    Whole(u64),
    List,
    Key(&'a str),
}

/// Walks one value and all that is in it, when it is deserialised.
pub(crate) struct Walk<'a, P> {
    /// Where the value lies, in the caller's own terms.
    pub place: P,
    /// For a list or a key, it gives the place of the items or of the key's value.
    pub visit: &'a mut dyn FnMut(P, Event) -> P,
}

impl<'de, P: Copy> DeserializeSeed<'de> for Walk<'_, P> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        (self.visit)(self.place, Event::Value);
        parser.deserialize_any(self)
    }
}

/// Accepts values that hold no memory of their own.
macro_rules! pass_over {
    ($($visit:ident($($kind:ty)?)),+) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        })+
    };
}

impl<'de, P: Copy> Visitor<'de> for Walk<'_, P> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("JSON")
    }

    pass_over!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_f64(f64));

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        (self.visit)(self.place, Event::Whole(number));
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        (self.visit)(self.place, Event::Text(text));
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let place = (self.visit)(self.place, Event::List);
        while list.next_element_seed(Walk { place, visit: self.visit })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            let place = (self.visit)(self.place, Event::Key(&key));
            object.next_value_seed(Walk { place, visit: self.visit })?;
        }
        Ok(())
    }
}
