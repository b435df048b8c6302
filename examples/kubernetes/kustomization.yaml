# kubectl apply -k examples/kubernetes; docs/kubernetes.md says what to set first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - models-volume.yaml
configMapGenerator:
  - name: llama-models
    files: [models.toml]
  - name: llama-store
    literals:
      - CUWAKE_STORE=s3://BUCKET/cuwake
      - AWS_REGION=us-east-1
images:
  # Set newName to where you pushed the Dockerfile's image.
  - name: cuwake-init
    newTag: 0.1.0
