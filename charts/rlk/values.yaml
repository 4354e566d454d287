# `rlk render` and `rlk submit` fill these in. With plain Helm:
#   helm install my-run charts/rlk --set image=REGISTRY/rlk:0.1.0 --set-file job=job.yaml

# The job, as one string: Helm would retype numbers and words inside a mapping.
job: "extends: rloo\n"
# Small files that the job names, as {relative path: base64}.
files: {}
# What `rlk submit` knows of the run's origin, as JSON text.
launch: "{}"
# A new value starts the count of the time limit anew. By default it follows the release's revision.
submission: ""

# With trainjob, `helm uninstall` leaves the TrainingRuntime behind.
backend: pytorchjob  # or trainjob, or job
nodes: 1
procsPerNode: 0  # 0 is one for each GPU, or 1
gpusPerNode: 0
gpuResource: nvidia.com/gpu

# The servers of `sampling.engine: vllm` that have GPUs of their own, on top of gpusPerNode.
vllm:
  servers: 0
  gpus: 1  # of each
  image: vllm/vllm-openai:v0.36.0
  cpu: "3"
  memory: 16Gi

image: rlk:0.1.0
imagePullPolicy: ""
imagePullSecrets: []

cpu: ""  # by default 3 for each GPU, or 1
memory: ""  # by default 8Gi for each process on a GPU, and 2Gi for one on CPUs
limitMemory: false
sharedMemory: 8Gi
resources: {}  # further limits, such as {rdma/hca: "1"}

volume:
  claim: ""  # an existing claim; without one the run gets its own, NAME-data
  storageClass: ""
  size: 100Gi
  accessMode: auto
  fsGroup: auto  # whether the kubelet gives the files to the pods' group; auto does on the run's own claim
extraVolumes: []
extraVolumeMounts: []

env: {}
secrets: {}  # {VARIABLE: {name: SECRET, key: KEY}}

nodeSelector: {}
tolerations: []
affinity: {}
priorityClass: ""
serviceAccount: ""
queue: ""
labels: {}
annotations: {}
user: 1000  # 0 leaves the choice to the cluster, as OpenShift needs
timeLimitSeconds: 0
graceSeconds: 360
# The port on which the pods meet; 0 leaves it to the back end. Runs on the host's network each need their own.
port: 0

# The training pod's whole spec as JSON text, in place of the chart's. rlk sets it to apply `cluster.pod`.
podSpec: ""

# Names a short-lived pod that gives the CLI access to the volume. If set, only that pod is rendered.
volumePod: ""
