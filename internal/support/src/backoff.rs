//! Exponential back-off between attempts.

use std::time::Duration;

/// A delay that doubles after each attempt, up to a maximum.
#[derive(Debug, Clone)]
pub struct Backoff {
    first_delay: Duration,
    max_delay: Duration,
    has_jitter: bool,
    attempts: u32,
}

impl Backoff {
    /// The back-off for calls to a hosted service or a cluster.
    pub const REMOTE_CALL: Self = Self::new(Duration::from_millis(200), Duration::from_millis(3200)).with_jitter();

    /// A back-off that starts at `first_delay` and stops growing at `max_delay`.
    pub const fn new(first_delay: Duration, max_delay: Duration) -> Self {
        Self {
            first_delay,
            max_delay,
            has_jitter: false,
            attempts: 0,
        }
    }

    /// Scales each delay by a random factor from 0.5 to 1.5, so that clients do not all retry at once.
    #[must_use]
    pub const fn with_jitter(mut self) -> Self {
        self.has_jitter = true;
        self
    }

    /// The delay after this many failed attempts, for a caller that counts attempts itself.
    pub fn delay_after(&self, attempts: u32) -> Duration {
        let factor = 2_u32.saturating_pow(attempts.saturating_sub(1));
        let delay = self.first_delay.saturating_mul(factor).min(self.max_delay);
        if self.has_jitter {
            delay.mul_f64(0.5 + fastrand::f64())
        } else {
            delay
        }
    }

    /// Counts one more failed attempt, and returns the delay before the next.
    pub fn next_delay(&mut self) -> Duration {
        self.attempts = self.attempts.saturating_add(1);
        self.delay_after(self.attempts)
    }

    /// Sleeps for [`next_delay`](Self::next_delay).
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Starts again from the first delay, as after a success.
    pub fn reset(&mut self) {
        self.attempts = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

    #[test]
    fn the_delay_doubles_up_to_the_maximum_and_can_start_again() {
        let mut backoff = BACKOFF;
        let seconds: Vec<_> = (0..5).map(|_| backoff.next_delay().as_secs()).collect();
        assert_eq!(seconds, [1, 2, 4, 5, 5]);
        assert_eq!(backoff.delay_after(u32::MAX), Duration::from_secs(5));
        backoff.reset();
        assert_eq!(backoff.next_delay(), Duration::from_secs(1));
    }

    #[test]
    fn jitter_varies_the_delay_by_up_to_half() {
        let delays: Vec<_> = (0..100)
            .map(|_| BACKOFF.with_jitter().delay_after(2).as_millis())
            .collect();
        assert!(delays.iter().all(|delay| (1000..=3000).contains(delay)), "{delays:?}");
        assert!(delays.iter().any(|delay| *delay != delays[0]), "{delays:?}");
    }
}
