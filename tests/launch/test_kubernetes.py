"""The manifests, against Kubernetes's schema, and with their containers as plain processes."""

import copy
import runpy
import signal
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from ftrt.errors import RETIRED_STATUS
from tests.launch.scripts import holders
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
MANIFESTS = {
    manifest["kind"]: manifest
    for path in ROOT.glob("examples/kubernetes/*.yaml")
    for manifest in yaml.safe_load_all(path.read_text())
}
SECRET = "made by kubectl"


def test_the_manifests_fit_the_schema():
    assert len(MANIFESTS) == 4
    for manifest in MANIFESTS.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    misspelt = copy.deepcopy(MANIFESTS["Job"])
    misspelt["spec"]["template"]["spec"]["terminationGracePeriod"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, "1.33", strict=True)


def pod(kind):
    return MANIFESTS[kind]["spec"]["template"]["spec"]


def environment(kind, index=0):
    """As the kubelet would fill it in."""
    fields = {
        "metadata.labels['batch.kubernetes.io/controller-uid']": "3f0c-uid",
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
    }

    def value(source):
        if source == {"secretKeyRef": {"name": "ftrt", "key": "secret"}}:
            return SECRET
        return fields[source["fieldRef"]["fieldPath"]]

    variables = pod(kind)["containers"][0]["env"]
    return {v["name"]: v.get("value") or value(v["valueFrom"]) for v in variables}


def python(script, *arguments):
    sys.argv = [script, *arguments]
    try:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    except SystemExit as exit:
        return exit.code


def test_the_containers_train_together_and_drain_within_the_policy(ftrt, processes, tmp_path):
    (server,), (replica,) = pod("Deployment")["containers"], pod("Job")["containers"]
    port = MANIFESTS["Service"]["spec"]["ports"][0]["port"]
    service = f"{MANIFESTS['Service']['metadata']['name']}:{port}"
    assert environment("Job")["FTRT_LIGHTHOUSE"] == service
    assert server["readinessProbe"]["tcpSocket"]["port"] == port
    assert int(environment("Job")["FTRT_GRACE_SEC"]) == pod("Job")["terminationGracePeriodSeconds"]

    def words(command, old, new):
        assert any(old in word for word in command)
        return [word.replace(old, new) for word in command[1:]]

    env = environment("Deployment")
    serve = words(server["command"], f"0.0.0.0:{port}", "127.0.0.1:0")
    address = ftrt(*serve, env=env).expect(r"Lighthouse at tcp://(\S+)\. ")[0]
    train = words(replica["command"], replica["volumeMounts"][0]["mountPath"], str(tmp_path))
    children = [
        processes.start(python, *train, env=environment("Job", i) | {"FTRT_LIGHTHOUSE": address})
        for i in range(MANIFESTS["Job"]["spec"]["parallelism"])
    ]
    wait_until(lambda: len(holders(address, SECRET)) == 3, 90)
    probe = words(server["livenessProbe"]["exec"]["command"], f"127.0.0.1:{port}", address)
    assert "replica_2" in ftrt(*probe, env=env).ends_with(0).stdout

    for child in children:
        child.signal(signal.SIGTERM)
    rules = MANIFESTS["Job"]["spec"]["podFailurePolicy"]["rules"]
    actions = {
        code: rule["action"]
        for rule in rules
        for code in rule.get("onExitCodes", {}).get("values", ())
    }
    assert [actions[child.result()] for child in children] == ["Ignore"] * 3
    assert actions[RETIRED_STATUS] == "FailIndex"
    assert list(tmp_path.glob("run1/step-*"))
