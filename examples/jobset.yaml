# One job on a v6e-16 slice of GKE: four hosts with four chips each. It has not been run on a cluster.
# Set the image, the bucket, the command, and a service account that may write to the bucket.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool  # A slice is a node pool.
spec:
  failurePolicy:
    maxRestarts: 3  # Of the entire Job, each time that it has used up its backoffLimit.
    rules:
      - name: gave_up
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimit: 20  # Containers that died with their supervisor, as when they ran out of memory.
          podReplacementPolicy: Failed  # A replacement starts only once the old container has saved and ended.
          podFailurePolicy:
            rules:
              - action: Ignore  # An eviction or a preemption: replace the host, and do not count it.
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
              - action: FailJob  # The supervisor has given up.
                onExitCodes:
                  containerName: train
                  operator: In
                  values: [42]
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 60  # More than --grace.
              serviceAccountName: trainer
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: train
                  image: my-image
                  command:
                    - robust-tpu
                    - run
                    - --model-dir=gs://my-bucket/model
                    - --give-up-code=42
                    - --grace=30
                    - --
                    - python
                    - train.py
                  env:
                    - name: NUM_HOSTS  # Only needed where GKE sets no TPU_WORKER_HOSTNAMES.
                      value: "4"
                  ports:
                    - containerPort: 8471  # The TPU runtime's.
                  resources:
                    requests:
                      google.com/tpu: 4
                    limits:
                      google.com/tpu: 4
