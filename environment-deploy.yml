# Installed on its own, into .env-deploy, for the tests of the Helm chart and the Compose file.
name: regatta
channels:
  - conda-forge
dependencies:
  - etcd=3
  - kubernetes-server=1.34
  - kubernetes-helm=4
  - docker-compose=5
