//! Topics with `{field}` placeholders, which are filled in for each output.

use std::fmt;

use tidings_client::topic_level;

/// A topic with any number of `{field}` placeholders. A brace itself is written twice.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicTemplate {
    /// The text before the first placeholder.
    head: String,
    /// Each placeholder's field, and the text that follows it.
    placeholders: Vec<(String, String)>,
}

impl TopicTemplate {
    /// A topic that stands for itself, braces and all.
    pub fn plain(topic: impl Into<String>) -> Self {
        Self { head: topic.into(), placeholders: Vec::new() }
    }

    /// Parses a template. Every brace must belong to a field, or be doubled.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut template = Self::plain("");
        let mut rest = text;
        while let Some(at) = rest.find(['{', '}']) {
            template.push(&rest[..at]);
            let (brace, after) = rest[at..].split_at(1);
            rest = match (after.strip_prefix(brace), after.split_once('}')) {
                (Some(after), _) => {
                    template.push(brace);
                    after
                }
                (None, Some((field, after)))
                    if brace == "{" && !field.is_empty() && !field.contains('{') =>
                {
                    template.placeholders.push((field.to_owned(), String::new()));
                    after
                }
                _ => {
                    return Err(format!(
                        "bad topic {text:?}: a field is written as in quakes/{{net}}, and a brace itself as {{{{ or }}}}"
                    ));
                }
            };
        }
        template.push(rest);
        Ok(template)
    }

    fn push(&mut self, text: &str) {
        self.placeholders.last_mut().map_or(&mut self.head, |(_, rest)| rest).push_str(text);
    }

    /// The text before the first placeholder, and each placeholder's field with the text that follows it.
    pub fn into_parts(self) -> (String, Vec<(String, String)>) {
        (self.head, self.placeholders)
    }

    /// The topic, if it has no fields.
    pub fn as_plain(&self) -> Option<&str> {
        self.placeholders.is_empty().then_some(&self.head)
    }

    /// The topic with `value` in the place of each field, as it stands.
    pub fn example(&self, value: &str) -> String {
        self.placeholders.iter().fold(self.head.clone(), |text, (_, rest)| text + value + rest)
    }

    /// A pattern that matches every topic which the template can give: each level that has a field
    /// becomes `+`.
    pub fn pattern(&self) -> String {
        let marked = self.example("+");
        Vec::from_iter(marked.split('/').map(|level| if level.contains('+') { "+" } else { level }))
            .join("/")
    }

    /// Fills in the topic. A value is percent-encoded where it would add a level, be a wildcard or
    /// make the topic a reserved one. The error is the first field that has no value.
    pub(crate) fn fill(&self, value_of: impl Fn(&str) -> Option<String>) -> Result<String, &str> {
        let mut topic = self.head.clone();
        for (field, rest) in &self.placeholders {
            topic += &topic_level(&value_of(field).ok_or(field.as_str())?);
            topic += rest;
        }
        Ok(topic)
    }
}

impl fmt::Display for TopicTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doubled = |text: &str| text.replace('{', "{{").replace('}', "}}");
        f.write_str(&doubled(&self.head))?;
        for (field, rest) in &self.placeholders {
            write!(f, "{{{field}}}{}", doubled(rest))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_within_its_level_and_is_never_a_wildcard() {
        let template = TopicTemplate::parse("{a}/x{{{b}}}").unwrap();
        let value_of = |field: &str| Some(if field == "a" { "$dead" } else { "p/#+" }.to_owned());
        assert_eq!(template.fill(value_of).unwrap(), "%24dead/x{p%2F%23%2B}");
        assert_eq!(template.fill(|_| None), Err("a"));
        assert_eq!([template.pattern(), template.to_string()], ["+/+", "{a}/x{{{b}}}"]);
        for bad in ["a/{", "a/}", "{}", "{a{b}}"] {
            assert!(TopicTemplate::parse(bad).is_err(), "{bad}");
        }
    }
}
