//! A day of the calendar, for the chat templates that print one.

use std::time::SystemTime;

use jiff::fmt::strtime;
use jiff::tz::Offset;
use jiff::{Timestamp, civil};
use serde::{Serialize, Serializer};

use super::value::{Given, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Date(civil::Date);

impl Date {
    /// In UTC.
    pub(crate) fn today() -> Self {
        Self(Offset::UTC.to_datetime(Timestamp::try_from(SystemTime::now()).unwrap_or_default()).date())
    }

    pub(super) fn read(given: &Given) -> Result<Self, String> {
        let date = text(given).ok().and_then(|text| civil::Date::strptime("%Y-%m-%d", text).ok());
        let date = date.filter(|date| date.year() >= 1970);
        date.map(Self).ok_or_else(|| r#"a date in quotes, such as "2025-07-26""#.into())
    }

    /// As `strftime` at this day's midnight, in English.
    pub(crate) fn format(self, pattern: &str) -> Result<String, jiff::Error> {
        strtime::format(pattern, civil::DateTime::from(self.0))
    }
}

impl Serialize for Date {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_printed_as_strftime_prints_it() {
        let read = |text| Date::read(&Given::typed(text)).ok();
        let leap_day = read("2024-2-29").unwrap();
        assert_eq!(serde_json::json!(leap_day), "2024-02-29");
        assert_eq!(
            leap_day.format("%a %d %b %Y, %B %-m %F, %A %e %y %H:%M:%S %%").unwrap(),
            "Thu 29 Feb 2024, February 2 2024-02-29, Thursday 29 24 00:00:00 %"
        );
        assert!(leap_day.format("%Q").unwrap_err().to_string().contains("%Q"));
        assert_eq!(["2100-02-29", "2024-13-01", "26 Jul"].map(read), [None; 3]);
    }
}
