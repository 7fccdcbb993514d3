//! What `eval` measures beside a loss and an accuracy, and how it shows that.

mod chrf;
mod class_report;
mod confusion;
mod figures;
mod translations;

pub(crate) use self::class_report::ClassReport;
pub(crate) use self::confusion::Confusion;
pub(crate) use self::figures::{Evaluation, Figures};
pub(crate) use self::translations::Translations;
