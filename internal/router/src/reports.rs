//! Passes the proxy's activity on to the sandbox's records, and to the clients that observe it.

use std::sync::{Arc, Mutex, Once};

use sandkit_core::Result;
use sandkit_core::internal::{ConnectionLog, RecordTarget};
use sandkit_core::record::Activity;
use sandkit_egress::Proxy;
use sandkit_support::lock;
use tokio::sync::broadcast;

/// An observer that falls this far behind misses activity.
const MAX_UNSENT: usize = 1024;

pub(crate) struct Reports {
    logs: Mutex<Vec<(RecordTarget, Arc<ConnectionLog>)>>,
    observers: broadcast::Sender<Activity>,
    subscription: Once,
}

impl Reports {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            logs: Mutex::default(),
            observers: broadcast::Sender::new(MAX_UNSENT),
            subscription: Once::new(),
        })
    }

    /// Every client that records names its record, which is usually the same one.
    pub(crate) fn add_record(self: &Arc<Self>, proxy: &Proxy, target: RecordTarget) -> Result<()> {
        let log = Arc::new(ConnectionLog::open(&target)?);
        {
            let mut logs = lock(&self.logs);
            if !logs.iter().any(|(other, _)| other.is_same_file(&target)) {
                logs.push((target, log));
            }
        }
        self.subscribe_to(proxy);
        Ok(())
    }

    pub(crate) fn add_observer(self: &Arc<Self>, proxy: &Proxy) -> broadcast::Receiver<Activity> {
        let observer = self.observers.subscribe();
        self.subscribe_to(proxy);
        observer
    }

    /// The proxy keeps its activity for its first observer. So the subscription waits until someone wants that activity.
    fn subscribe_to(self: &Arc<Self>, proxy: &Proxy) {
        self.subscription.call_once(|| {
            let reports = Arc::clone(self);
            proxy.observe(Arc::new(move |activity| reports.report(activity)));
        });
    }

    fn report(&self, activity: Activity) {
        for (_, log) in lock(&self.logs).iter() {
            log.report(activity.clone());
        }
        // Sending fails while nobody observes.
        self.observers.send(activity).ok();
    }

    pub(crate) async fn finish(&self) {
        let logs = lock(&self.logs).clone();
        for (_, log) in logs {
            log.finish().await;
        }
    }
}
