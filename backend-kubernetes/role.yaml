# All that the backend `kubernetes` needs in a namespace. Bind it to the account that runs sandkit.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandkit
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, patch, delete]
  # A WebSocket is opened with `get`, and from Kubernetes 1.35 needs `create` too.
  - apiGroups: [""]
    resources: [pods/attach, pods/exec]
    verbs: [get, create]
  # Optional. A pod's events tell whether an autoscaler is adding a node, which is then waited for.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
