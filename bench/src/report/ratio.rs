//! Ratios of times, each with the interval that the noise leaves open.
//!
//! The intervals are for 95%, from Student's t on the logarithms of the times.

use std::fmt;

use super::{Series, format_number, median};

/// Student's t for a two-sided 95%, from each number of degrees of freedom on.
const T_VALUES: [(usize, f64); 10] = [
    (1, 12.71),
    (2, 4.30),
    (3, 3.18),
    (4, 2.78),
    (5, 2.57),
    (6, 2.45),
    (8, 2.31),
    (12, 2.18),
    (20, 2.09),
    (60, 2.00),
];
/// A median varies more than a mean does, by this factor in its variance.
const MEDIAN_VARIANCE_FACTOR: f64 = std::f64::consts::FRAC_PI_2;

#[derive(Debug, Clone, Copy)]
pub(super) struct Ratio {
    pub(super) value: f64,
    /// `None` where single runs say nothing of the noise.
    noise: Option<Noise>,
}

/// The uncertainty of a ratio's logarithm.
#[derive(Debug, Clone, Copy)]
struct Noise {
    variance: f64,
    degrees_of_freedom: usize,
}

impl Ratio {
    /// The median of `series` over that of `other`, if neither has a failure.
    pub(super) fn of_series(series: &Series, other: &Series) -> Option<Self> {
        Self::of_times(&series.times_ms, &other.times_ms).filter(|_| !series.has_failed() && !other.has_failed())
    }

    pub(super) fn of_times(times: &[f64], others: &[f64]) -> Option<Self> {
        let value = median(times)? / median(others)?;
        let noise = noise_of_median(times)
            .zip(noise_of_median(others))
            .map(|(first, second)| Noise {
                variance: first.variance + second.variance,
                degrees_of_freedom: first.degrees_of_freedom.min(second.degrees_of_freedom),
            });
        value.is_normal().then_some(Self { value, noise })
    }

    /// The geometric mean of several tasks' ratios.
    ///
    /// If a task has only single runs, the spread among the tasks stands in for the noise.
    pub(super) fn mean_of(ratios: &[Self]) -> Option<Self> {
        let values = Vec::from_iter(ratios.iter().map(|ratio| ratio.value));
        let count = values.len() as f64;
        let noises: Option<Vec<_>> = ratios.iter().map(|ratio| ratio.noise).collect();
        let noise = match noises {
            Some(noises) => Some(Noise {
                variance: noises.iter().map(|noise| noise.variance).sum::<f64>() / (count * count),
                degrees_of_freedom: pooled_degrees_of_freedom(&noises),
            }),
            None => noise_of_mean(&values),
        };
        let value = (values.iter().map(|value| value.ln()).sum::<f64>() / count).exp();
        value.is_normal().then_some(Self { value, noise })
    }

    pub(super) fn interval(&self) -> Option<(f64, f64)> {
        let noise = self.noise?;
        let (_, t_value) = T_VALUES.iter().rfind(|(least, _)| *least <= noise.degrees_of_freedom)?;
        let factor = (t_value * noise.variance.sqrt()).exp();
        factor.is_finite().then_some((self.value / factor, self.value * factor))
    }
}

/// Of the logarithm of the median of `times`: what normal noise would give, or what the ranks show if that is more.
///
/// Times are often skewed, or fall into two clusters. The ranks that enclose the median 95 times in 100 show that.
fn noise_of_median(times: &[f64]) -> Option<Noise> {
    let mut noise = noise_of_mean(times)?;
    noise.variance *= MEDIAN_VARIANCE_FACTOR;
    let mut sorted = times.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    // Those ranks lie the square root of the count to either side of the middle, four standard errors apart.
    let low_rank = (times.len() / 2).saturating_sub(times.len().isqrt());
    let standard_error = (sorted[times.len() - 1 - low_rank] / sorted[low_rank]).ln() / 4.0;
    noise.variance = noise.variance.max(standard_error.powi(2));
    Some(noise)
}

/// Of the mean of the logarithms of `values`.
fn noise_of_mean(values: &[f64]) -> Option<Noise> {
    let degrees_of_freedom = values.len().checked_sub(1).filter(|degrees| *degrees > 0)?;
    let count = values.len() as f64;
    let mean = values.iter().map(|value| value.ln()).sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value.ln() - mean).powi(2)).sum();
    Some(Noise {
        variance: squares / (count - 1.0) / count,
        degrees_of_freedom,
    })
}

/// The Welch-Satterthwaite equation, by which one noisy task counts for little more than its own runs.
#[expect(clippy::cast_possible_truncation, reason = "rounding down widens the interval")]
fn pooled_degrees_of_freedom(noises: &[Noise]) -> usize {
    let variance: f64 = noises.iter().map(|noise| noise.variance).sum();
    let weights: f64 = noises
        .iter()
        .map(|noise| noise.variance.powi(2) / noise.degrees_of_freedom as f64)
        .sum();
    // The small addend keeps a whole number from being rounded down.
    ((variance.powi(2) / weights + 1e-6) as usize).max(1)
}

/// As in `0.620 (0.550 to 0.700)`.
impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_number(self.value))?;
        match self.interval() {
            Some((low, high)) => write!(f, " ({} to {})", format_number(low), format_number(high)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_holds_the_true_ratio_at_least_95_times_in_100() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut times = |runs, center: f64| Vec::from_iter((0..runs).map(|_| center * (1.0 + random.f64().powi(3))));
        for (runs, tasks) in [(2, 1), (3, 1), (5, 1), (40, 1), (3, 5), (1, 24)] {
            let mut misses = 0;
            for _ in 0..1000 {
                let ratios =
                    Vec::from_iter((0..tasks).filter_map(|_| Ratio::of_times(&times(runs, 1.0), &times(runs, 2.0))));
                let (low, high) = Ratio::mean_of(&ratios).unwrap().interval().unwrap();
                misses += usize::from(!(low..high).contains(&0.5));
            }
            assert!(misses <= 65, "{misses} misses with {runs} runs of {tasks} tasks");
        }
    }

    #[test]
    fn steady_runs_give_a_narrow_interval_and_a_single_run_gives_none() {
        let steady = Ratio::of_times(&[10.0, 10.1, 9.9], &[20.0, 20.2, 19.8]).unwrap();
        assert_eq!(steady.to_string(), "0.500 (0.478 to 0.522)");
        assert_eq!(Ratio::of_times(&[1.0], &[2.0, 2.1]).unwrap().interval(), None);
    }
}
