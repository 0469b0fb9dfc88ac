//! What the command of `sub --exec` is told, and what it can say.

use crate::rig::{Cluster, ProcessOutput};

/// Runs `script` on the samples of `jobs` as a member of the group `g`, until it has succeeded once.
fn run_member(cluster: &Cluster, flags: &[&str], script: &str) -> ProcessOutput {
    let member = ["sub", "jobs", "--group", "g", "--since", "start", "--count", "1"];
    cluster.run(&[&member, flags, &["--timeout", "60s", "--exec", script]].concat())
}

#[tokio::test]
async fn the_command_gets_attributes_as_text_whatever_they_hold() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let publish = client.publish("jobs").attribute("customer-name", "$(echo no) 'x'");
    let publish = publish.attribute("size", 3).attribute("nul", "a\0b");
    publish.attribute("a.b", 1).attribute("a_b", 2).await.unwrap();
    let script = r#"printf '%s\n' "$TIDINGS_ATTRIBUTE_CUSTOMER_NAME" "$TIDINGS_ATTRIBUTE_SIZE" "${TIDINGS_ATTRIBUTE_A_B-unset}" "$TIDINGS_ATTRIBUTES""#;
    let output = run_member(&cluster, &[], script);
    assert!(output.stderr.contains(r#"["a.b", "a_b", "nul"] cannot have"#), "{output:?}");
    let json = r#"{"a.b":1,"a_b":2,"customer-name":"$(echo no) 'x'","nul":"a\u0000b","size":3}"#;
    assert_eq!(output.succeeded(), format!("$(echo no) 'x'\n3\nunset\n{json}\n"));

    // Each of these bytes takes six in JSON, which no variable could hold.
    client.publish("jobs").attribute("a", "\u{1}".repeat(30_000)).await.unwrap();
    let size = run_member(&cluster, &[], r#"wc -c < "$TIDINGS_ATTRIBUTES_FILE""#).succeeded();
    assert_eq!(size.trim(), "180008");
}

#[test]
fn the_command_can_put_a_sample_off_or_give_it_up() {
    let cluster = Cluster::start(1);
    cluster.publish("jobs", "bad\nlate", &[]);
    let script = r#"read -r job; case $job$TIDINGS_ATTEMPT in
        bad1) echo give-up no such address >> "$TIDINGS_CONTROL" ;;
        late1) printf 'retry-after 100ms' >> "$TIDINGS_CONTROL"; exit 1 ;;
        *) echo "$job $TIDINGS_ATTEMPT" ;;
    esac"#;
    assert_eq!(run_member(&cluster, &["--backoff", "1h"], script).succeeded(), "late 2\n");
    let letter = cluster.json(&["sub", "$dead/g", "--since", "start", "--count", "1"]);
    assert_eq!(letter["attributes"]["tidings-reason"], "no such address");
}

#[test]
fn a_command_that_says_it_is_working_outlasts_the_ack_timeout() {
    let cluster = Cluster::start(1);
    cluster.publish("jobs", "slow", &[]);
    let script = r#"for _ in 1 2 3 4 5 6 7 8 9 10; do echo working >> "$TIDINGS_CONTROL"; sleep 0.4; done; echo "$TIDINGS_ATTEMPT""#;
    let flags = ["--ack-timeout", "2s", "--max-attempts", "1"];
    assert_eq!(run_member(&cluster, &flags, script).succeeded(), "1\n");
    assert_eq!(cluster.json(&["subscriptions", "show", "g"])["dead_letters"], 0);
}

#[test]
fn a_wrong_instruction_ends_sub_and_costs_no_attempt() {
    let cluster = Cluster::start(1);
    cluster.publish("jobs", "x", &[]);
    for (line, cause) in [
        ("giveup", "write `working`"),
        ("retry-after soon", "a duration looks like"),
        ("retry-after 8d", "7 days at most"),
    ] {
        let script = format!(r#"echo {line} >> "$TIDINGS_CONTROL""#);
        run_member(&cluster, &[], &script).exited_with(2, cause);
    }
    assert_eq!(run_member(&cluster, &[], "echo $TIDINGS_ATTEMPT").succeeded(), "1\n");
    let script = r#"echo give-up >> "$TIDINGS_CONTROL""#;
    cluster
        .run(&["sub", "jobs", "--durable", "d", "--since", "start", "--exec", script])
        .exited_with(2, "needs --group");
}
