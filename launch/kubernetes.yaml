# One run on 4 nodes of 8 GPUs, for Kubernetes 1.31 or newer: kubectl apply -f launch/kubernetes.yaml
# Set the image, the arguments, the resources and the claim. The number of nodes appears three times.
apiVersion: v1
kind: Service # gives pod N the name attnres-N.attnres
metadata:
  name: attnres
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: attnres
---
apiVersion: batch/v1
kind: Job
metadata:
  name: attnres
  labels:
    # Gang scheduling: Kueue holds the Job back until all its pods fit. Name your LocalQueue. Without Kueue it is ignored.
    kueue.x-k8s.io/queue-name: default
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 8 # failed pods, so about two failures of the whole job
  podReplacementPolicy: Failed # a new pod waits until the old one has saved
  podFailurePolicy:
    rules:
      - action: Ignore # evicted or preempted
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: Ignore # RETRY_EXIT_CODE
        onExitCodes: { operator: In, values: [75] }
      - action: FailJob # bad input
        onExitCodes: { operator: In, values: [2] }
  template:
    spec:
      subdomain: attnres
      restartPolicy: Never
      terminationGracePeriodSeconds: 630 # a little over SAVE_SECONDS
      containers:
        - name: train
          image: attnres-train:cuda
          command: [/opt/attnres/launch/torchrun.sh]
          args: ["data.paths=[/shared/data/corpus]", run.dir=/shared/runs/first]
          env:
            - { name: NNODES, value: "4" }
            - { name: MASTER_ADDR, value: attnres-0.attnres }
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: NODE_ADDR, value: attnres-$(INDEX).attnres }
            - { name: SAVE_SECONDS, value: "600" }
            # When one pod is evicted, all stop. With exit code 0 the others would count as complete.
            - { name: RETRY_EXIT_CODE, value: "75" }
            - { name: TMPDIR, value: /scratch }
            - { name: XDG_CACHE_HOME, value: /shared/cache } # so that compiled kernels outlive a pod
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef: { name: wandb, key: api-key, optional: true }
          envFrom: # AWS_ACCESS_KEY_ID and the like, for a checkpoint.dir or data in S3
            - secretRef: { name: s3, optional: true }
          securityContext:
            capabilities: { add: [IPC_LOCK] } # InfiniBand and RoCE pin NCCL's buffers
          resources: # Pods that use more than they request are evicted first. Fit these to your nodes.
            requests: { nvidia.com/gpu: 8, cpu: 64, memory: 768Gi, ephemeral-storage: 500Gi }
            limits: { nvidia.com/gpu: 8, cpu: 64, memory: 768Gi }
          volumeMounts:
            - { name: shared, mountPath: /shared }
            - { name: memory, mountPath: /dev/shm } # NCCL needs more than the default 64 MiB
            - { name: scratch, mountPath: /scratch } # a save to S3 passes through it: this node's share of a checkpoint
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: attnres # ReadWriteMany
        - name: memory
          emptyDir: { medium: Memory }
        - name: scratch
          emptyDir: {}
