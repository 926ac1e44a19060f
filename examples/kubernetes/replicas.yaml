# Three replicas of one rank each. docs/kubernetes.md says how to use these manifests.
apiVersion: batch/v1
kind: Job
metadata:
  name: ftrt-train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimitPerIndex: 10
  podFailurePolicy:
    rules:
      - action: Ignore  # preempted or evicted
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # drained
        onExitCodes: {operator: In, values: [143]}
      - action: FailIndex  # retired: its machine may be faulty, and the others finish the job
        onExitCodes: {operator: In, values: [86]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      shareProcessNamespace: true  # or the script is process 1, which cannot be killed from inside
      terminationGracePeriodSeconds: 120  # one step and one checkpoint must fit
      containers:
        # It needs no probe: no Service leads here, and a stuck replica ends itself.
        - name: replica
          image: your-image-with-ftrt
          command: [python, examples/train_ddp.py, --checkpoints, /checkpoints/run1]
          env:
            - {name: FTRT_LIGHTHOUSE, value: "ftrt-lighthouse:29510"}
            - {name: FTRT_REPLICAS, value: "3"}
            - {name: NUM_REPLICA_GROUPS, value: "3"}
            - {name: FTRT_GRACE_SEC, value: "120"}
            - {name: FTRT_HANG_AFTER_SEC, value: "600"}
            - {name: FTRT_CONNECT_TIMEOUT_SEC, value: "600"}  # the lighthouse may start later
            - {name: PYTHONUNBUFFERED, value: "1"}
            - name: FTRT_SECRET
              valueFrom:
                secretKeyRef: {name: ftrt, key: secret}
            - name: FTRT_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: REPLICA_GROUP_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests: {cpu: "1", memory: 2Gi}  # for a GPU, add limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: ftrt-checkpoints
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ftrt-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
