# In place of kubernetes.yaml, for a root on S3. Set both images and ROOT, and give the secret `facetrec-s3` the keys
# AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, outside AWS, AWS_ENDPOINT_URL. They need only read the root.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: facetrec-serving
spec:
  replicas: 2
  selector:
    matchLabels: {app: facetrec-serving}
  template:
    metadata:
      labels: {app: facetrec-serving}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # TF Serving has no file system for S3, so each pod keeps a copy. The first is made before the server starts.
      initContainers:
        - name: first-copy
          image: &image registry.example.com/facetrec:0.1.0
          args: [mirror, $(ROOT), /mirror]
          env: &root
            - {name: ROOT, value: "s3://my-bucket/facetrec"}
          envFrom: &secret
            - secretRef: {name: facetrec-s3}
          resources: &small
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mirror
            - {name: mirror, mountPath: /mirror}
      containers:
        - name: serving
          image: registry.example.com/facetrec-serving:0.1.0
          args:
            - --model_config_file=/models/models.config
            - --model_config_file_poll_wait_seconds=5
            - --allow_version_labels_for_unavailable_models=true
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          readinessProbe:
            tcpSocket: {port: rest}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: *confined
          volumeMounts:
            - {name: mirror, mountPath: /models, subPath: serving, readOnly: true}
        - name: mirror
          image: *image
          args: [mirror, $(ROOT), /mirror, --poll=5]
          env: *root
          envFrom: *secret
          resources: *small
          securityContext: *confined
          volumeMounts: *mirror
      volumes:
        - name: mirror
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: facetrec
spec:
  selector: {app: facetrec-serving}
  ports:
    - {name: grpc, port: 8500}
    - {name: rest, port: 8501}
