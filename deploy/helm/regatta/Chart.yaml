apiVersion: v2
name: regatta
description: A coordinator, a lighthouse and pools of workers, which train one model on unequal GPUs.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
