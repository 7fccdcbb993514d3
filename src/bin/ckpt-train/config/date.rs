//! A day of the calendar, for the chat templates that print one.

use std::fmt;
use std::time::SystemTime;

use serde::{Serialize, Serializer};

use super::value::{Given, text};

const MONTHS: &str = "January February March April May June July August September October November December";
/// From that of 1 January 1970 on.
const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Date {
    /// Since 1 January 1970.
    days: u64,
}

/// Each month from January 1970 on: its year, its number from 1, and its days.
fn months() -> impl Iterator<Item = [u64; 3]> {
    (1970..10_000_u64).flat_map(|year| {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let lengths = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
        (1..).zip(lengths).map(move |(month, days)| [year, month, days])
    })
}

impl Date {
    /// In UTC.
    pub(crate) fn today() -> Self {
        Self { days: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 86_400 }
    }

    pub(super) fn read(given: &Given) -> Result<Self, String> {
        let date = text(given).ok().and_then(|text| Self::parse(&text));
        date.ok_or_else(|| r#"a date in quotes, such as "2025-07-26""#.into())
    }

    fn parse(text: &str) -> Option<Self> {
        let parts: Vec<u64> = text.split('-').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let [year, month, day] = parts.try_into().ok()?;
        let mut days = 0;
        for [this_year, this_month, length] in months() {
            if [this_year, this_month] == [year, month] {
                return (1..=length).contains(&day).then(|| Self { days: days + day - 1 });
            }
            days += length;
        }
        None
    }

    /// The year, the month and the day.
    fn parts(self) -> [u64; 3] {
        let mut left = self.days;
        for [year, month, length] in months() {
            if left < length {
                return [year, month, left + 1];
            }
            left -= length;
        }
        [9999, 12, 31]
    }

    /// As `strftime` at this day's midnight, in English. The error is the directive that it does not know.
    pub(crate) fn format(self, pattern: &str) -> Result<String, String> {
        let [year, month, day] = self.parts();
        let month_name = MONTHS.split(' ').nth(month as usize - 1).unwrap_or_default();
        let weekday = WEEKDAYS[(self.days % 7) as usize];
        let mut text = String::new();
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            if character != '%' {
                text.push(character);
                continue;
            }
            let width = if characters.next_if_eq(&'-').is_some() { 1 } else { 2 };
            text += &match characters.next().unwrap_or('%') {
                'Y' => year.to_string(),
                'y' => format!("{:0width$}", year % 100),
                'm' => format!("{month:0width$}"),
                'd' => format!("{day:0width$}"),
                'e' => format!("{day:width$}"),
                'F' => self.to_string(),
                'B' => month_name.into(),
                'b' => month_name[..3].into(),
                'A' => weekday.into(),
                'a' => weekday[..3].into(),
                'H' | 'M' | 'S' => "0".repeat(width),
                '%' => "%".into(),
                other => return Err(format!("%{other}")),
            };
        }
        Ok(text)
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [year, month, day] = self.parts();
        write!(f, "{year}-{month:02}-{day:02}")
    }
}

impl Serialize for Date {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_printed_as_strftime_prints_it() {
        let leap_day = Date::parse("2024-02-29").unwrap();
        assert_eq!(leap_day.days, 19_782);
        assert_eq!(
            leap_day.format("%a %d %b %Y, %B %-m %F").unwrap(),
            "Thu 29 Feb 2024, February 2 2024-02-29"
        );
        assert_eq!(leap_day.format("%Q").unwrap_err(), "%Q");
        assert_eq!(["2100-02-29", "2024-13-01", "26 Jul"].map(Date::parse), [None; 3]);
    }
}
