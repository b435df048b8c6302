apiVersion: v1
kind: Service
metadata:
  name: llama
spec:
  selector: { app: llama }
  ports:
    - { name: http, port: 80, targetPort: http }
