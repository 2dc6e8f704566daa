# Set the image, and a volume claim that holds the pipeline's root and that several nodes can mount, as
# kubernetes-volume.yaml's does. With kubernetes-shop.yaml, name its claim here, and `subPath: runs/serving`.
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
      containers:
        - name: serving
          image: registry.example.com/facetrec-serving:0.1.0
          args:
            # The pipeline writes this file, and moves the labels `stable` and `canary` in it.
            - --model_config_file=/models/models.config
            - --model_config_file_poll_wait_seconds=5
            - --allow_version_labels_for_unavailable_models=true
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          # TF Serving opens its ports once a version of each model is loaded and warm.
          readinessProbe:
            tcpSocket: {port: rest}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: root, mountPath: /models, subPath: serving, readOnly: true}
      volumes:
        - name: root
          persistentVolumeClaim: {claimName: facetrec-root, readOnly: true}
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
