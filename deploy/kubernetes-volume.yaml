# The claim that kubernetes.yaml mounts. Its replicas and the pipeline may each be on another node, so name a
# class that many can mount, such as NFS, Filestore or EFS. A cloud's default disk attaches to one node only.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: facetrec-root
spec:
  accessModes: [ReadWriteMany]
  storageClassName: nfs
  resources:
    requests: {storage: 100Gi}
