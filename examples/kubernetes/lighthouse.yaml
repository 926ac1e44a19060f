# The job's lighthouse. docs/kubernetes.md says how to use these manifests.
apiVersion: v1
kind: Service
metadata:
  name: ftrt-lighthouse
spec:
  selector:
    app: ftrt-lighthouse
  ports:
    - name: lighthouse
      port: 29510
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftrt-lighthouse
spec:
  replicas: 1
  strategy:
    type: Recreate  # two lighthouses at once would split the job in two
  selector:
    matchLabels:
      app: ftrt-lighthouse
  template:
    metadata:
      labels:
        app: ftrt-lighthouse
    spec:
      enableServiceLinks: false
      containers:
        - name: lighthouse
          image: your-image-with-ftrt
          command: [ftrt, lighthouse, --bind, "0.0.0.0:29510", --min-replicas, "2"]
          env:
            - name: FTRT_SECRET
              valueFrom:
                secretKeyRef: {name: ftrt, key: secret}
          ports:
            - containerPort: 29510
          readinessProbe:
            tcpSocket: {port: 29510}
            periodSeconds: 1  # replicas cannot recover from a failure until it passes
          livenessProbe:
            exec:
              command: [ftrt, status, --lighthouse, "127.0.0.1:29510"]
            initialDelaySeconds: 10
            periodSeconds: 30
            timeoutSeconds: 15
          resources:
            requests: {cpu: "1", memory: 512Mi}
