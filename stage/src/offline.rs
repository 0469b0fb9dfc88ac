//! A stage with no cluster.

use tidings_client::Error;

use crate::{Done, Engine, Input, Plan};

/// Gives each input's fate to `each`, in order. With nobody to mend it, a program that keeps failing ends the run.
pub async fn run_offline<E: From<Error>>(
    plan: Plan,
    mut next: impl AsyncFnMut() -> Result<Option<Input>, E>,
    mut each: impl FnMut(Input, Done) -> Result<(), E>,
) -> Result<(), E> {
    let most_setbacks = plan.max_attempts.saturating_mul(2).saturating_add(plan.paths.len() as u32);
    let (mut engine, mut has_more) = (Engine::new(plan), true);
    engine.begin(None)?;
    while has_more || !engine.is_idle() || !engine.wind_down() {
        engine.advance()?;
        if engine.setbacks.0 > most_setbacks {
            return Err(Error::Failed(format!("giving up, since {}", engine.setbacks.1)).into());
        }
        let has_room = has_more && engine.has_room();
        tokio::select! {
            biased;
            input = next(), if has_room => match input? {
                Some(input) => engine.push(input)?,
                None => has_more = false,
            },
            report = engine.wait() => if let Some(report) = report {
                engine.handle(report).await;
            },
        }
        engine.take_step().0.into_iter().try_for_each(|(input, done)| each(input, done))?;
    }
    Ok(())
}
