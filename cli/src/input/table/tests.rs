//! Tests of reading tables as people save them.

use std::io::{Cursor, Write};

use super::CsvFlags;
use super::columns::Decimal;
use crate::input::{Fields, Template};

const CLEAN: &str = "id,name,price\n007,\"Müller, A\",19.90\n8,\"two\n\nlines\",\n";
const ROWS: [&str; 2] = [
    r#"{"id":"007","name":"Müller, A","price":19.90}"#,
    r#"{"id":8,"name":"two\n\nlines","price":null}"#,
];

/// The rows as JSON, or the first error with its line.
async fn read(flags: CsvFlags, table: impl Into<Vec<u8>>) -> Result<Vec<String>, String> {
    let mut lines = flags.read(Box::new(Cursor::new(table.into())), 200);
    let mut rows = Vec::new();
    while let Some((number, row)) = lines.next().await {
        let row = row.map_err(|failure| failure.at(number).message)?;
        rows.push(String::from_utf8(row).unwrap());
    }
    Ok(rows)
}

#[tokio::test]
async fn a_table_gives_the_same_rows_however_it_was_saved() {
    let with =
        |delimiter: &str| CLEAN.replace(',', delimiter).replace(&format!("r{delimiter}"), "r,");
    for table in [
        CLEAN.to_owned(),
        CLEAN.trim_end().to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        with(";"),
        with("\t"),
        with("|"),
        format!("sep=;\n{}", with(";")),
        format!("Orders, March\n\n{}", with(";")),
        format!("\n\nOrders\nExported:,2026-03-01\n\n{CLEAN},,\n\n"),
        format!("Orders,,\n,,\n{CLEAN}"),
        format!("# from the shop, in euros\n{CLEAN}"),
        CLEAN.replace("price\n", "price,,\n\n").replace("90\n", "90,,\n  \nid,name,price\n"),
        CLEAN.replace("id,name", "\"id\",name ").replace("19.90", "\"19.90\""),
    ] {
        assert_eq!(read(CsvFlags::default(), table.clone()).await.expect(&table), ROWS, "{table}");
    }
}

#[tokio::test]
async fn a_cell_is_typed_only_if_that_loses_nothing() {
    let typed = [
        "0",
        "-12",
        "1.50",
        "0.1",
        "1e-05",
        "2.5E3",
        "9007199254740992",
        "0.30000000000000004",
        "true",
    ];
    let text = [
        "007",
        "+1",
        "-0",
        ".5",
        "5.",
        "12E3",
        "1e999",
        "1.0e-999",
        "9007199254740993",
        "123456789012345678901",
        "0.1234567890123456789",
        "NaN",
        "null",
        "yes",
        " 1",
        "1 2",
        "2026-03-01",
    ];
    let cases = typed.map(|cell| (cell, cell.to_owned())).into_iter();
    for (cell, json) in
        cases.chain(text.map(|cell| (cell, format!("{cell:?}")))).chain([("FALSE", "false".into())])
    {
        let rows = read(CsvFlags::default(), format!("k,v\na,{cell}\n")).await.unwrap();
        assert_eq!(rows, [format!(r#"{{"k":"a","v":{json}}}"#)]);
    }
}

#[tokio::test]
async fn what_is_unclear_is_refused_with_its_line_and_cause() {
    let long = format!("a,b\n1,\"x\n{}", "line\n".repeat(100));
    for (table, line, cause) in [
        (&b"a,b,a\n1,2,3\n"[..], 1, "column 1 and column 3"),
        (b"a,,c\n1,2,3\n", 2, "column 2 has a value, but no name"),
        (b",value\n0,5\n", 2, "column 1 has a value, but no name"),
        (b"a,b,c\r\n1,\"x\r\ny\",3\r\n\r\n4,5\r\n", 5, "all its cells"),
        (b"a,b,c\n1,2\n3,4,5\n6,7,8\n", 2, "all its cells"),
        (b"a,b\n1,5,2,5\n3,5,4,5\n", 2, "put quotes around"),
        (b"a,b\n1,2\n3,\"x\n4,y\n", 3, "never closed"),
        (long.as_bytes(), 2, "never closed"),
        (b"a,b\n1,Z\xfcrich\n", 2, "UTF-8"),
        (b"\xff\xfea\0,\0b\0", 1, "UTF-16"),
        (b"1,2\n3,4\n", 1, "add a header"),
        (b"Guests\n\nname\nAnn\n", 1, "its title or its header"),
        (b"{\"a\":1,\"b\":2}\n", 1, "this is JSON"),
        (b"a;b\nx;1,5\n", 2, "--decimal comma"),
    ] {
        let message = read(CsvFlags::default(), table).await.expect_err(cause);
        assert!(message.starts_with(&format!("{line}: ")) && message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn flags_settle_what_a_table_leaves_open() {
    let decimal = |mark| CsvFlags { decimal: Some(mark), ..CsvFlags::default() };
    assert_eq!(
        read(decimal(Decimal::Comma), "a;b\n1,5;1.234\n").await.unwrap(),
        [r#"{"a":1.5,"b":"1.234"}"#]
    );
    assert_eq!(
        read(decimal(Decimal::Point), "a;b\n1,5;1.234\n").await.unwrap(),
        [r#"{"a":"1,5","b":1.234}"#]
    );
    let chosen = CsvFlags { header_line: Some(2), delimiter: Some(b':'), decimal: None };
    assert_eq!(
        read(chosen, "x:y\nland:2026\nde:5\n").await.unwrap(),
        [r#"{"land":"de","2026":5}"#]
    );
}

#[tokio::test]
async fn a_table_may_have_one_column_or_no_rows() {
    let rows = read(CsvFlags::default(), "name\na;b\n\"c,d\"\nname\n").await.unwrap();
    assert_eq!(rows, [r#"{"name":"a;b"}"#, r#"{"name":"c,d"}"#, r#"{"name":"name"}"#]);
    for table in ["", "\n\n", "a,b\n"] {
        assert_eq!(read(CsvFlags::default(), table).await, Ok(Vec::new()));
    }
}

#[tokio::test]
async fn a_row_does_not_wait_for_a_quiet_pipe() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut lines = CsvFlags::default().read(Box::new(reader), 200);
    for (text, number, row) in
        [("a;b\n1;2\n", 2, r#"{"a":1,"b":2}"#), ("3;4\n", 3, r#"{"a":3,"b":4}"#)]
    {
        writer.write_all(text.as_bytes()).unwrap();
        let (line, json) = lines.next().await.unwrap();
        assert_eq!((line, json.unwrap()), (number, row.into()));
    }
}

#[test]
fn a_template_takes_a_number_as_the_table_spells_it() {
    let fields = Fields::of_row(br#"{"a":1.10,"b":1.1,"c":7}"#);
    assert_eq!(Template::topic("{a}/{b}/{c}").unwrap().fill_topic(&fields).unwrap(), "1.10/1.1/7");
}
