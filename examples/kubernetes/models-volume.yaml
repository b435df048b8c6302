# The weights and the compiled kernels, shared by all replicas.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 50Gi }
