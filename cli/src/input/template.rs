//! Topics, attribute values, ids and names with `{field}` placeholders, filled from each payload's JSON.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;
use tidings_filter::parse_payload;
use tidings_stage::TopicTemplate;

/// How much room a topic's buffer starts with for each field and the text after it, so that it seldom has
/// to grow.
const TYPICAL_FIELD_BYTES: usize = 32;

/// From this size on, whole numbers that differ may be parsed as the same float.
const MIN_INEXACT_FLOAT: f64 = (1u64 << 53) as f64;

/// Text with any number of `{field}` placeholders.
#[derive(Debug)]
pub struct Template {
    /// The text before the first placeholder.
    head: String,
    /// Each placeholder's field, and the text that follows it.
    placeholders: Vec<(String, String)>,
}

/// A payload as a source of fields. It is parsed once, and only if a template needs a field.
pub struct Fields<'a> {
    payload: &'a [u8],
    json: OnceCell<Result<Value, String>>,
    /// Whether the payload is a table's row, whose numbers fill templates as the table spells them.
    is_row: bool,
}

impl<'a> Fields<'a> {
    pub fn of(payload: &'a [u8]) -> Self {
        Self { payload, json: OnceCell::new(), is_row: false }
    }

    /// The fields of a table's row. `1.10` stays `1.10`, so it cannot get the topic or the id of `1.1`.
    pub fn of_row(payload: &'a [u8]) -> Self {
        Self { is_row: true, ..Self::of(payload) }
    }

    fn parse_row(&self) -> serde_json::Result<Value> {
        let cells: BTreeMap<String, &RawValue> = serde_json::from_slice(self.payload)?;
        let fields = cells.into_iter().map(|(name, cell)| {
            let value: Value = serde_json::from_str(cell.get())?;
            let is_respelled = value.is_f64() && as_text(&value) != cell.get();
            Ok((name, if is_respelled { cell.get().into() } else { value }))
        });
        fields.collect::<Result<_, _>>().map(Value::Object)
    }

    /// Parses the payload as JSON, and failing that with the more lenient `parse_payload`, which takes
    /// values such as `NaN`. The error tells the user what is wrong with the payload.
    fn parse(&self) -> Result<Value, String> {
        if self.is_row {
            return self.parse_row().map_err(|error| error.to_string());
        }
        if let Ok(json) = serde_json::from_slice(self.payload) {
            return Ok(json);
        }
        if let Err(error) = str::from_utf8(self.payload) {
            return Err(format!(
                "it is not UTF-8 at byte {}; save it as UTF-8",
                error.valid_up_to() + 1
            ));
        }
        parse_payload(self.payload).map_err(|error| {
            format!("it is not JSON: {}", error.to_string().replace("line 1 ", ""))
        })
    }

    /// Looks a field up as a key of the payload's object or, failing that, as a path such as
    /// `geo.zone`. `place` names what needs the field, for the error message.
    fn get(&self, field: &str, place: &str) -> Result<&Value, String> {
        let json = self.json.get_or_init(|| self.parse()).as_ref();
        let json =
            json.map_err(|problem| format!("{place} needs the field {field:?}, and {problem}"))?;
        match json.get(field).or_else(|| field.split('.').try_fold(json, Value::get)) {
            Some(Value::Null) | None => Err(format!("it has no {field:?} for {place}")),
            Some(Value::Array(_) | Value::Object(_)) => {
                Err(format!("its {field:?} is not text, a number or a boolean"))
            }
            Some(plain) => Ok(plain),
        }
    }
}

impl Template {
    /// Parses a topic. Every brace must belong to a field, or be doubled to stand for itself.
    pub fn topic(text: &str) -> Result<Self, String> {
        let (head, placeholders) = TopicTemplate::parse(text)?.into_parts();
        Ok(Self { head, placeholders })
    }

    /// Parses the id or name that `flag` gives. Braces work as in a topic.
    pub fn name(flag: &str, text: &str) -> Result<Self, String> {
        Self::topic(text).map_err(|_| {
            format!(
                "bad {flag} {text:?}: a field is written as in order-{{id}}, and a brace itself as {{{{ or }}}}"
            )
        })
    }

    /// Parses an attribute's value. Only braces around a plain name are a field, so a value that is
    /// JSON stays as it is. `{{name}}` stands for `{name}`.
    pub fn attribute(text: &str) -> Self {
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_alphabetic() || c == '_')
                && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c))
        };
        let mut template = Self { head: String::new(), placeholders: Vec::new() };
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('{') {
            template.push(before);
            let doubled = after.strip_prefix('{').and_then(|inner| inner.split_once("}}"));
            rest = match (doubled, after.split_once('}')) {
                (Some((name, after)), _) if is_name(name) => {
                    template.push(&format!("{{{name}}}"));
                    after
                }
                (_, Some((name, after))) if is_name(name) => {
                    template.placeholders.push((name.to_owned(), String::new()));
                    after
                }
                _ => {
                    template.push("{");
                    after
                }
            };
        }
        template.push(rest);
        template
    }

    /// Appends literal text.
    fn push(&mut self, text: &str) {
        self.placeholders.last_mut().map_or(&mut self.head, |(_, rest)| rest).push_str(text);
    }

    /// The text, if it has no fields.
    pub fn plain(&self) -> Option<&str> {
        self.placeholders.is_empty().then_some(&self.head)
    }

    /// A pattern that matches every topic which the template can give: each level that has a field becomes
    /// `+`.
    pub fn pattern(&self) -> String {
        let marked =
            self.placeholders.iter().fold(self.head.clone(), |text, (_, rest)| text + "+" + rest);
        Vec::from_iter(marked.split('/').map(|level| if level.contains('+') { "+" } else { level }))
            .join("/")
    }

    /// Fills in a topic. A field fills part of one level, so its value cannot hold `/`.
    pub fn fill_topic(&self, fields: &Fields<'_>) -> Result<Cow<'_, str>, String> {
        if let Some(topic) = self.plain() {
            return Ok(topic.into());
        }
        let mut topic =
            String::with_capacity(self.head.len() + TYPICAL_FIELD_BYTES * self.placeholders.len());
        topic.push_str(&self.head);
        for (field, rest) in &self.placeholders {
            let value = as_text(fields.get(field, "the topic")?);
            if value.contains('/') {
                return Err(format!(
                    "its {field:?} is {value:.60?}, whose / would add a level to the topic"
                ));
            }
            topic.extend([&value, rest.as_str()]);
        }
        Ok(topic.into())
    }

    /// Fills in an id or a name, which `place` names for errors. It must tell one sample from another, so
    /// a field may not be blank, or a number whose last digits are lost.
    pub fn fill_name(&self, fields: &Fields<'_>, place: &str) -> Result<String, String> {
        let mut name = self.head.clone();
        for (field, rest) in &self.placeholders {
            let value = fields.get(field, place)?;
            if value.is_f64() && value.as_f64().is_some_and(|n| n.abs() >= MIN_INEXACT_FLOAT) {
                return Err(format!(
                    "its {field:?} is too large a number to be exact in {place}; write it as text"
                ));
            }
            let text = as_text(value);
            if text.trim().is_empty() {
                return Err(format!("its {field:?} is blank, and {place} needs it"));
            }
            name.extend([&text, rest.as_str()]);
        }
        Ok(name)
    }

    /// Fills in an attribute's value. A value that is one field alone keeps that field's type.
    pub fn fill_attribute(&self, fields: &Fields<'_>) -> Result<tidings_client::Value, String> {
        let mut text = self.head.clone();
        for (field, rest) in &self.placeholders {
            let value = fields.get(field, "an attribute")?;
            if self.placeholders.len() == 1
                && text.is_empty()
                && rest.is_empty()
                && !value.is_string()
            {
                return Ok(tidings_client::Value::read(&as_text(value)));
            }
            text.extend([&as_text(value), rest.as_str()]);
        }
        Ok(text.into())
    }
}

/// A JSON string without its quotes, or any other value as it is written in JSON.
fn as_text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| value.to_string().into(), Cow::Borrowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_come_from_the_payload_and_are_not_themselves_expanded() {
        let template = Template::topic("q/{net}/{geo.zone}x{{y}}").unwrap();
        let fill = |payload: &str| {
            template.fill_topic(&Fields::of(payload.as_bytes())).map(Cow::into_owned)
        };
        assert_eq!(
            fill(r#"{"net": "{a}", "geo": {"zone": 7}, "depth": NaN}"#).unwrap(),
            "q/{a}/7x{y}"
        );
        assert_eq!(fill(r#"{"net": null}"#).unwrap_err(), r#"it has no "net" for the topic"#);
    }

    #[test]
    fn unbalanced_braces_in_a_topic_are_refused() {
        for topic in ["a/{", "a/}", "{}", "{a{b}}", "{a}}"] {
            assert!(Template::topic(topic).is_err(), "{topic}");
        }
    }

    #[test]
    fn an_id_takes_any_field_that_tells_samples_apart() {
        let template = Template::name("--id", "o-{order id}").unwrap();
        let fill = |value: &str| {
            let payload = format!(r#"{{"order id": {value}}}"#);
            template.fill_name(&Fields::of(payload.as_bytes()), "the id")
        };
        assert_eq!(fill(r#""a/7""#).unwrap(), "o-a/7");
        assert_eq!(fill("18446744073709551615").unwrap(), "o-18446744073709551615");
        assert!(fill("18446744073709551617").unwrap_err().contains("write it as text"));
        assert!(fill(r#"" ""#).unwrap_err().contains("blank"));
    }

    #[test]
    fn an_attribute_takes_fields_and_leaves_json_alone() {
        let fill = |text| {
            Template::attribute(text).fill_attribute(&Fields::of(br#"{"n": 4, "s": "7"}"#)).unwrap()
        };
        assert_eq!(
            [fill("{n}"), fill("{s}"), fill("{n}-{s}")],
            [4.into(), "7".into(), "4-7".into()]
        );
        assert_eq!(
            [fill(r#"{"a":{"b":1}}"#), fill("{{n}}")],
            [r#"{"a":{"b":1}}"#.into(), "{n}".into()]
        );
    }
}
