# All that the rlk command needs in a namespace. Bind it to a person or to CI's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rlk
rules:
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, list, create, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs, trainingruntimes]
    verbs: [get, list, create, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, create, delete]
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims, services, pods]
    verbs: [get, list, create, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Optional: lets preflight see that a queue exists, and `status` read why Kueue holds a run.
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues, workloads]
    verbs: [list]
  # Optional: lets preflight see that a Secret and its key exist.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
