apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama
spec:
  replicas: 1
  selector:
    matchLabels: { app: llama }
  template:
    metadata:
      labels: { app: llama }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # The variables for a service named cuwake or vllm would pass for their settings.
      enableServiceLinks: false
      # serve gives open requests 20 s, and then takes the model off the GPU.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: cuwake
          image: cuwake-init
          command: [cp, -a, /cuwake/., /opt/cuwake]
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 256Mi }
          volumeMounts:
            - { name: cuwake, mountPath: /opt/cuwake }
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.26.0
          # Through a shell, to add to the image's own PATH.
          command: [sh, -c, 'PATH=/opt/cuwake/bin:$PATH exec cuwake serve /etc/cuwake/models.toml']
          env:
            # The weights and compiled kernels are cached under it. A snapshot maps the kernels again by their paths.
            - { name: HOME, value: /models }
            # For the shim, which a snapshot carries.
            - { name: XDG_DATA_HOME, value: /var/lib }
          envFrom:
            - configMapRef: { name: llama-store }
            - secretRef: { name: llama-keys }
          ports:
            - { name: http, containerPort: 8000 }
          # Neither probe wakes the model, and a parked one is ready.
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            # No CPU limit: a copy takes 12 threads for under a second, and a quota would throttle it.
            requests: { cpu: "8", memory: 48Gi, nvidia.com/gpu: "1" }
            # 17 for the pool, 4 for the processes, 4 for CRIU's files at a save, and the cache in use.
            limits: { memory: 48Gi, nvidia.com/gpu: "1" }
          securityContext:
            # Only for CRIU. Without `snapshot` in models.toml, leave this out.
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, NET_ADMIN, NET_RAW, SETPCAP, SYS_CHROOT, SYS_TIME, DAC_READ_SEARCH]
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
          volumeMounts:
            - { name: cuwake, mountPath: /opt/cuwake, readOnly: true }
            - { name: config, mountPath: /etc/cuwake, readOnly: true }
            - { name: models, mountPath: /models }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: cuwake
          emptyDir: {}
        - name: config
          configMap: { name: llama-models }
        - name: models
          persistentVolumeClaim: { claimName: llama-models }
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
