//! Parses tokens into a syntax tree by recursive descent.
//!
//! Every recursion counts against the nesting limit, so no filter can overflow the stack. From the
//! loosest binding to the tightest, the rules are OR, AND, NOT, predicate, sum, product, sign and
//! operand. A method that is named after a rule consumes the tokens of that rule and returns its tree.

use crate::lexer::Token;
use crate::like::Like;
use crate::scalar::Scalar;
use crate::syntax::{Comparison, Expr, Field, Operator, PathStep};
use crate::{FilterError, FilterLimits, Value};

const KEYWORDS: [&str; 7] = ["AND", "OR", "NOT", "BETWEEN", "IN", "LIKE", "IS"];
const COMPARISONS: [(&str, Comparison); 8] = [
    ("=", Comparison::Equal),
    ("==", Comparison::Equal),
    ("<>", Comparison::NotEqual),
    ("!=", Comparison::NotEqual),
    ("<", Comparison::Less),
    ("<=", Comparison::LessOrEqual),
    (">", Comparison::Greater),
    (">=", Comparison::GreaterOrEqual),
];

type Parsed<T = Expr> = Result<T, FilterError>;

/// Parses a whole filter from tokens with their columns. The last token must be [`Token::End`].
pub fn parse(mut tokens: Vec<(usize, Token)>, limits: &FilterLimits) -> Parsed {
    tokens.reverse();
    let mut parser = Parser { tokens, depth: 0, limits };
    let filter = parser.or_expression()?;
    parser.require_condition(&filter)?;
    match parser.peek() {
        Token::End => Ok(filter),
        _ => parser.expected("AND, OR or the end of the filter"),
    }
}

/// Parses a single name, such as `geo.city` or `$topic`.
pub fn parse_name(mut tokens: Vec<(usize, Token)>, limits: &FilterLimits) -> Parsed {
    tokens.reverse();
    let mut parser = Parser { tokens, depth: 0, limits };
    match (parser.operand()?, parser.peek()) {
        (name @ (Expr::Field(_) | Expr::Topic | Expr::Priority | Expr::Publisher), Token::End) => {
            Ok(name)
        }
        _ => Err(FilterError::at(1, "expected one name, such as city, geo.city or $topic")),
    }
}

/// The state of one parse.
struct Parser<'a> {
    /// The remaining tokens with their columns, in reverse so that the next is last. `Token::End`
    /// is never taken.
    tokens: Vec<(usize, Token)>,
    /// The present nesting.
    depth: usize,
    limits: &'a FilterLimits,
}

impl Parser<'_> {
    fn or_expression(&mut self) -> Parsed {
        self.joined("OR", Self::and_expression, Expr::Any)
    }

    fn and_expression(&mut self) -> Parsed {
        self.joined("AND", Self::negation, Expr::All)
    }

    /// Parses conditions that are separated by `keyword`, and combines them with `join`. A lone
    /// part is returned as it is, and need not be a condition.
    fn joined(
        &mut self,
        keyword: &str,
        part: fn(&mut Self) -> Parsed,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Parsed {
        let mut parts = Vec::new();
        loop {
            let next = part(self)?;
            if parts.is_empty() && !self.next_is(keyword) {
                return Ok(next);
            }
            self.require_condition(&next)?;
            parts.push(next);
            if !self.eat(keyword) {
                return Ok(join(parts));
            }
        }
    }

    /// Parses a predicate with any number of NOTs before it.
    fn negation(&mut self) -> Parsed {
        if !self.eat("NOT") {
            return self.predicate();
        }
        let inner = self.nested(Self::negation)?;
        self.require_condition(&inner)?;
        Ok(Expr::Not(inner.into()))
    }

    /// Parses a value, and the comparison, IS NULL, BETWEEN, IN or LIKE that may follow it.
    fn predicate(&mut self) -> Parsed {
        let value = Box::new(self.sum()?);
        if let Some(comparison) = self.eat_one_of(&COMPARISONS) {
            if self.next_is("NULL") {
                return Err(
                    self.error_here("a comparison with NULL is never true; use IS [NOT] NULL")
                );
            }
            return Ok(Expr::Compare(value, comparison, self.sum()?.into()));
        }
        let is_null_test = self.eat("IS");
        let negated = self.eat("NOT");
        let test = if is_null_test {
            self.require("NULL")?;
            Expr::IsNull(value)
        } else if self.eat("BETWEEN") {
            let low = self.sum()?.into();
            self.require("AND")?;
            return Ok(Expr::Between { value, low, high: self.sum()?.into(), negated });
        } else if self.eat("IN") {
            Expr::In(value, self.list()?)
        } else if self.eat("LIKE") {
            Expr::Like(value, self.like()?)
        } else if negated {
            return self.expected("BETWEEN, IN or LIKE");
        } else {
            return Ok(*value);
        };
        Ok(if negated { Expr::Not(test.into()) } else { test })
    }

    /// Parses what follows LIKE: the pattern, and an optional ESCAPE clause.
    fn like(&mut self) -> Parsed<Like> {
        let column = self.column();
        let pattern = self.text("a pattern in quotes")?;
        let mut escape = None;
        if self.eat("ESCAPE") {
            let column = self.column();
            let text = self.text("one character in quotes")?;
            let character =
                text.parse().map_err(|_| FilterError::at(column, "expected one character"))?;
            escape = Some(character);
        }
        Like::parse(&pattern, escape).map_err(|problem| FilterError::at(column, problem))
    }

    /// Parses one or more values in parentheses, separated by commas.
    fn list(&mut self) -> Parsed<Vec<Expr>> {
        self.require("(")?;
        let mut items = vec![self.nested(Self::sum)?];
        while self.eat(",") {
            items.push(self.nested(Self::sum)?);
        }
        if !self.eat(")") {
            return self.expected("',' or ')'");
        }
        Ok(items)
    }

    fn sum(&mut self) -> Parsed {
        self.chain(&[("+", Operator::Add), ("-", Operator::Subtract)], Self::product)
    }

    fn product(&mut self) -> Parsed {
        self.chain(&[("*", Operator::Multiply), ("/", Operator::Divide)], Self::signed)
    }

    /// Parses parts that are separated by left-associative operators of equal precedence.
    fn chain(&mut self, operators: &[(&str, Operator)], part: fn(&mut Self) -> Parsed) -> Parsed {
        let first = part(self)?;
        let mut rest = Vec::new();
        while let Some(operator) = self.eat_one_of(operators) {
            rest.push((operator, part(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Arithmetic(first.into(), rest) })
    }

    /// Parses an operand with any leading signs. A minus before a number is part of that literal,
    /// so that the lowest integer can be written.
    fn signed(&mut self) -> Parsed {
        let Some(sign) = self.eat_one_of(&[("+", Operator::Add), ("-", Operator::Subtract)]) else {
            return self.operand();
        };
        if let Token::Number(digits) = self.peek()
            && sign == Operator::Subtract
        {
            return self.number(&format!("-{digits}"));
        }
        let zero = Expr::Literal(Some(Value::Integer(0)));
        Ok(Expr::Arithmetic(zero.into(), vec![(sign, self.nested(Self::signed)?)]))
    }

    /// Consumes the next token, a number, whose text with any minus sign is `spelling`. Hexadecimal
    /// and the Java suffixes `L`, `F` and `D` are accepted, as in JMS.
    fn number(&mut self, spelling: &str) -> Parsed {
        let (sign, digits) = spelling.split_at(usize::from(spelling.starts_with('-')));
        let whole = digits.strip_suffix(['l', 'L']).unwrap_or(digits);
        let is_whole = whole.bytes().all(|byte| byte.is_ascii_digit());
        let number = if let Some(hex) = whole.strip_prefix("0x").or(whole.strip_prefix("0X")) {
            i64::from_str_radix(&format!("{sign}{hex}"), 16).ok().map(Scalar::Integer)
        } else if is_whole && whole.len() > 1 && whole.starts_with('0') {
            return self.expected("a number with no leading zero, which JMS would read as octal (put a code in quotes)");
        } else if is_whole {
            Scalar::Text(&spelling[..sign.len() + whole.len()]).as_number()
        } else {
            Scalar::Text(spelling.strip_suffix(['f', 'F', 'd', 'D']).unwrap_or(spelling))
                .as_number()
        };
        let value = match number {
            Some(Scalar::Integer(value)) => Value::Integer(value),
            Some(Scalar::Float(value)) => Value::Float(value),
            _ => return self.expected("a decimal number that fits 64 bits"),
        };
        self.tokens.pop();
        Ok(Expr::Literal(Some(value)))
    }

    /// Parses a literal, a name, a function call or an expression in parentheses.
    fn operand(&mut self) -> Parsed {
        if self.eat("(") {
            let inner = self.nested(Self::or_expression)?;
            self.require(")")?;
            return Ok(inner);
        }
        let constants = [("TRUE", Some(true)), ("FALSE", Some(false)), ("NULL", None)];
        if let Some(constant) = self.eat_one_of(&constants) {
            return Ok(Expr::Literal(constant.map(Value::Boolean)));
        }
        match self.peek().clone() {
            Token::Number(digits) => self.number(&digits),
            Token::Parameter(_) => self.expected("a name"),
            Token::Value(value) => {
                self.tokens.pop();
                Ok(Expr::Literal(Some(value)))
            }
            Token::Text(_) => Ok(Expr::Literal(Some(Value::Text(self.text("text")?)))),
            Token::Word(word) if word.starts_with('$') => {
                let property = match word.as_str() {
                    "$topic" => Expr::Topic,
                    "$priority" => Expr::Priority,
                    "$publisher" => Expr::Publisher,
                    _ => return self.expected("$topic, $priority or $publisher"),
                };
                self.tokens.pop();
                Ok(property)
            }
            Token::Word(_) if KEYWORDS.iter().any(|keyword| self.next_is(keyword)) => {
                self.expected("a name or a value")
            }
            Token::Word(_) if self.tokens[self.tokens.len() - 2].1 == Token::Symbol("(") => {
                self.call()
            }
            Token::Word(_) | Token::Quoted(_) => self.field(),
            Token::Symbol(_) | Token::End => self.expected("a name or a value"),
        }
    }

    /// Parses a call of a function.
    fn call(&mut self) -> Parsed {
        let wrong_count = self.error_here("partition takes two values: a key and a count");
        if self.eat("partition") {
            return self.list()?.try_into().map(Expr::Partition).map_err(|_| wrong_count);
        }
        let wrong_count = self.error_here("distance_km takes four values: lat1, lon1, lat2, lon2");
        if !self.eat("distance_km") {
            return self.expected("the function distance_km or partition");
        }
        self.list()?.try_into().map(Expr::DistanceKm).map_err(|_| wrong_count)
    }

    /// Parses a path such as `a.b[0]`, which may also be the name of an attribute.
    fn field(&mut self) -> Parsed {
        let mut attribute = self.name()?;
        let mut path = vec![PathStep::Key(attribute.clone())];
        loop {
            if self.eat(".") {
                let key = self.name()?;
                attribute.extend([".", &key]);
                path.push(PathStep::Key(key));
            } else if self.eat("[") {
                let Token::Number(digits) = self.peek() else { return self.expected("an index") };
                let Ok(index) = digits.parse() else { return self.expected("an index") };
                self.tokens.pop();
                self.require("]")?;
                attribute.push_str(&format!("[{index}]"));
                path.push(PathStep::Index(index));
            } else {
                return Ok(Expr::Field(Field { attribute, path }));
            }
        }
    }

    /// Consumes one part of a field's path: a bare word, or a name in backticks.
    fn name(&mut self) -> Parsed<String> {
        let (Token::Word(name) | Token::Quoted(name)) = self.peek().clone() else {
            return self.expected("a name");
        };
        self.tokens.pop();
        Ok(name)
    }

    /// Consumes quoted text. `wanted` describes that text in the error if something else is next.
    fn text(&mut self, wanted: &str) -> Parsed<String> {
        let Token::Text(text) = self.peek().clone() else { return self.expected(wanted) };
        self.tokens.pop();
        Ok(text)
    }

    /// Runs `inner` one level deeper, unless that exceeds the nesting limit.
    fn nested(&mut self, inner: fn(&mut Self) -> Parsed) -> Parsed {
        self.depth += 1;
        self.limits.check_depth(self.depth)?;
        let parsed = inner(self);
        self.depth -= 1;
        parsed
    }

    fn peek(&self) -> &Token {
        &self.tokens[self.tokens.len() - 1].1
    }

    /// The column of the next token, for errors.
    fn column(&self) -> usize {
        self.tokens[self.tokens.len() - 1].0
    }

    /// Whether the next token is this keyword, in any case, or this symbol.
    fn next_is(&self, wanted: &str) -> bool {
        match self.peek() {
            Token::Word(word) => word.eq_ignore_ascii_case(wanted),
            Token::Symbol(symbol) => *symbol == wanted,
            _ => false,
        }
    }

    /// Consumes the next token if it is this keyword or symbol, and returns whether it was.
    fn eat(&mut self, wanted: &str) -> bool {
        let is_wanted = self.next_is(wanted);
        if is_wanted {
            self.tokens.pop();
        }
        is_wanted
    }

    /// Consumes the next token if it is one of `choices`, and returns that choice's meaning.
    fn eat_one_of<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        for &(wanted, meaning) in choices {
            if self.eat(wanted) {
                return Some(meaning);
            }
        }
        None
    }

    /// Consumes this keyword or symbol, and fails if something else is next.
    fn require(&mut self, wanted: &str) -> Parsed<()> {
        if self.eat(wanted) { Ok(()) } else { self.expected(&format!("'{wanted}'")) }
    }

    /// Fails if `parsed` can never be TRUE or FALSE, as with `1 + 2`. The error points at the next token,
    /// where a comparison was expected.
    fn require_condition(&self, parsed: &Expr) -> Parsed<()> {
        if parsed.may_be_condition() { Ok(()) } else { self.expected("a comparison") }
    }

    /// Fails with "expected `wanted`, found" and the next token.
    fn expected<T>(&self, wanted: &str) -> Parsed<T> {
        Err(self.error_here(&format!("expected {wanted}, found {}", self.peek())))
    }

    fn error_here(&self, problem: &str) -> FilterError {
        FilterError::at(self.column(), problem)
    }
}
