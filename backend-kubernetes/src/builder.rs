//! The backend's settings, typed.

use std::path::Path;
use std::time::Duration;

use sandkit_core::{backend_builder, setting_choices};

use crate::Kubernetes;

backend_builder! {
    /// Opens the backend `kubernetes` with typed settings.
    KubernetesBuilder for Kubernetes {
        /// Sets the kubeconfig file. By default it is found as `kubectl` finds it, or the in-cluster account is used.
        kubeconfig(impl AsRef<Path>) => path;
        /// Sets the kubeconfig's context.
        context(impl Into<String>) => text;
        /// Sets where new pods go, and which pods are listed. The default is the context's namespace.
        namespace(impl Into<String>) => text;
        /// Sets the pods' `runtimeClassName`, as for gVisor or Kata.
        runtime_class(impl Into<String>) => text;
        /// Sets the labels and values that a node must have.
        node_selector(impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) => pairs;
        /// Sets the pods' tolerations, each as `KEY[=VALUE][:EFFECT]`.
        tolerations(impl IntoIterator<Item = impl Into<String>>) => list;
        /// Names the secrets with which images are pulled.
        pull_secrets(impl IntoIterator<Item = impl Into<String>>) => list;
        /// Sets a file with a template for the pods.
        pod_template(impl AsRef<Path>) => path;
        /// Sets the image that receives the agent. The default is `busybox:stable`.
        init_image(impl Into<String>) => text;
        /// Sets what keeps a sandbox off the network.
        network(KubernetesNetwork) => text;
        /// Sets how long a sandbox outlives an owner that has died or cannot reach it. The default is a minute.
        lease(Duration) => duration;
        /// Sets the most that a lifetime can be set or extended to. The default is 24 hours.
        max_lifetime(Duration) => duration;
        /// Sets how long a pod may wait for a node. The default is a minute, unless an autoscaler is adding a node.
        schedule_timeout(Duration) => duration;
        /// Sets how long a pod may take to run, pulls included. The default is ten minutes.
        start_timeout(Duration) => duration;
        /// Sets a static build of the agent for the nodes' architecture.
        agent(impl AsRef<Path>) => path;
    }
}

setting_choices! {
    /// What keeps a sandbox off the cluster's network.
    KubernetesNetwork {
        /// The pod's interfaces are taken down, which needs `NET_ADMIN`. The default.
        Down = "down",
        /// A NetworkPolicy of your own, which the cluster must enforce.
        Policy = "policy",
        /// Nothing of sandkit's: the cluster's own rules decide.
        Cluster = "cluster",
    }
}
