# Stage III as a KubeRay RayJob: a head with no GPU, and two nodes of four GPUs.
#
#     kubectl create secret generic contour-rl-s3 --from-env-file=aws.env
#     kubectl apply -f rayjob.yaml
#
# Replace IMAGE with an image that you have built from the repository's Dockerfile. The operator must be a release
# that has authOptions. This file has not been run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: contour-rl
spec:
  entrypoint: >-
    contour-rl train paper cluster.address=auto cluster.gpus=8
    data=s3://BUCKET/datasets/refer model=s3://BUCKET/runs/contours/final out=s3://BUCKET/runs/rl
  backoffLimit: 5  # After the loss of the head, a new cluster runs the same command, which resumes.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # The image's.
    authOptions:  # Ray does not start without a token. KubeRay makes one, and gives it to every pod.
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The driver has the head to itself.
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              envFrom:  # Only the driver reads and writes S3.
                - secretRef:
                    name: contour-rl-s3
              resources:
                limits: {cpu: 4, memory: 32Gi, ephemeral-storage: 100Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: IMAGE
                resources:
                  limits: {cpu: 16, memory: 128Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: 4}
