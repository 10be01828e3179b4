# The images of deploy/containers/Dockerfile, wherever you have pushed them.
images:
  server: regatta-server
  cpu: regatta-worker
  cuda: regatta-worker-cuda
  tag: ""  # By default the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Their names.

# Each Secret named here holds one folder that `coordinator credentials` made. You create them, so
# that no key is stored with the release, and a new token reaches the pods without a restart.
serverSecret: ""  # By default RELEASE-server.
mutualTls: false

logFormat: json
# How long work in flight may go on after SIGTERM. Kubernetes waits five seconds more.
graceSeconds: 25

# Lets workers connect to one another, for `ddp`, `fsdp`, `local_sgd` and `diloco`. Peers prove that they
# belong to the job, but their tensors are neither encrypted nor authenticated.
mesh:
  enabled: false
  networkPolicy: true  # Admits only this release's workers to those ports.

coordinator:
  storage:
    size: 50Gi
    className: ""  # By default the cluster's.
    existingClaim: ""  # Used instead, if given.
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: "1", memory: 2Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

lighthouse:
  # HOST:PORT, if workers outside Kubernetes must reach it too. By default its Service.
  address: ""
  heartbeatTimeout: 5s
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 128Mi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# What all pools have in common. A pool may override any of it: maps are merged, and lists replaced.
worker:
  replicas: 0
  device: cuda  # One GPU each, or cpu.
  # The pool runs on nodes that have one of `gpuProducts` for this label, or with none on any node.
  gpuLabel: nvidia.com/gpu.product
  gpuProducts: []
  secret: ""  # By default RELEASE-worker.
  labels: {}  # For a job's workers.labels. Each worker also has pool=NAME.
  allowTorchScript: false
  minRows: 10  # The fewest of a worker's rows that a job may learn about.
  lendHubLogin: false  # Lets every job use an HF_TOKEN in `env`, and the private models in the cache.
  # Snapshots, and the private tensors of `personalized` jobs. Unless persistent, they go with the pod.
  state:
    persistent: true
    size: 20Gi
    className: ""
  # A volume for jobs' data paths, as in {persistentVolumeClaim: {claimName: data, readOnly: true}}.
  data: {}
  dataPerWorker: false  # Each worker sees only the volume's folder that has its id as a name.
  cacheSize: 50Gi  # Downloaded data and models. It goes with the pod.
  # /dev/shm, for NCCL's own buffers. Pods never share it: to NCCL, each is a machine of its own.
  sharedMemory: 1Gi
  # A worker has a thread for each CPU that it requests.
  resources:
    requests: {cpu: "3", memory: 8Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # A cuda pool also tolerates the taint nvidia.com/gpu.
  priorityClassName: ""
  runtimeClassName: ""

# Each pool with replicas is a StatefulSet. A worker's id is its pod's name, RELEASE-POOL-N.
pools:
  t4:
    gpuProducts: [Tesla-T4]
  a10g:
    gpuProducts: [NVIDIA-A10G]
  a100:
    gpuProducts:
      - NVIDIA-A100-SXM4-40GB
      - NVIDIA-A100-SXM4-80GB
      - NVIDIA-A100-PCIE-40GB
      - NVIDIA-A100-80GB-PCIe
  h100:
    gpuProducts: [NVIDIA-H100-80GB-HBM3, NVIDIA-H100-PCIe, NVIDIA-H100-NVL]
  cpu:
    device: cpu

# How many workers, of all pools together, draining nodes may take away at once.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# For the Prometheus Operator.
podMonitor:
  enabled: false
  secret: ""  # A viewer's folder. By default RELEASE-viewer.
  interval: 15s
  labels: {}  # Those by which your Prometheus selects PodMonitors.
