//! A topic with `{field}` holes, filled from each line's JSON.

use std::borrow::Cow;

use serde_json::Value;

/// Text, then any number of fields, each followed by more text.
#[derive(Debug)]
pub struct Template {
    head: String,
    holes: Vec<(String, String)>,
}

impl Template {
    pub fn parse(topic: &str) -> Result<Self, String> {
        let unbalanced = || format!("bad topic {topic:?}: a field is written as in quakes/{{net}}");
        let mut parts = topic.split('{');
        let head = parts.next().filter(|head| !head.contains('}')).ok_or_else(unbalanced)?;
        let hole = |part: &str| {
            let split = part
                .split_once('}')
                .filter(|(field, rest)| !field.is_empty() && !rest.contains('}'));
            split.map(|(field, rest)| (field.to_owned(), rest.to_owned())).ok_or_else(unbalanced)
        };
        Ok(Self { head: head.to_owned(), holes: parts.map(hole).collect::<Result<_, _>>()? })
    }

    /// The pattern with `+` for each level that has a field.
    pub fn pattern(&self) -> String {
        let marked = self.holes.iter().fold(self.head.clone(), |text, (_, rest)| text + "+" + rest);
        Vec::from_iter(marked.split('/').map(|level| if level.contains('+') { "+" } else { level }))
            .join("/")
    }

    /// A field is a key of the line's object or, failing that, a path such as `geo.zone`.
    pub fn fill(&self, line: &[u8]) -> Result<Cow<'_, str>, String> {
        if self.holes.is_empty() {
            return Ok(self.head.as_str().into());
        }
        let json: Value = serde_json::from_slice(line).map_err(|error| {
            let problem = error.to_string().replace("line 1 ", "");
            format!("the topic needs a field, and the line is not JSON: {problem}")
        })?;
        let mut topic = self.head.clone();
        for (field, rest) in &self.holes {
            match json.get(field).or_else(|| field.split('.').try_fold(&json, Value::get)) {
                Some(Value::String(text)) => topic += text,
                Some(plain @ (Value::Number(_) | Value::Bool(_))) => topic += &plain.to_string(),
                Some(Value::Null) | None => {
                    return Err(format!("it has no {field:?} for the topic"));
                }
                Some(_) => return Err(format!("its {field:?} is not text, a number or a boolean")),
            }
            topic += rest;
        }
        Ok(topic.into())
    }
}

#[cfg(test)]
mod tests {
    use super::Template;

    #[test]
    fn fields_come_from_the_line_and_are_not_themselves_expanded() {
        let template = Template::parse("q/{net}/{geo.zone}x").unwrap();
        assert_eq!(template.fill(br#"{"net": "{a}", "geo": {"zone": 7}}"#).unwrap(), "q/{a}/7x");
        assert_eq!(
            template.fill(br#"{"net": null}"#).unwrap_err(),
            r#"it has no "net" for the topic"#
        );
    }

    #[test]
    fn unbalanced_braces_are_refused() {
        for topic in ["a/{", "a/}", "{}", "{a{b}}", "{a}}"] {
            assert!(Template::parse(topic).is_err(), "{topic}");
        }
    }
}
