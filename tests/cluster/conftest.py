import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from tests.cluster.harness import HAS_REAL_CONTROLLERS, Namespace, kubectl
from tests.cluster.stand_ins.controller import schemaless_crds, webhook
from tests.cluster.stand_ins.kueue import Kueue
from tests.cluster.stand_ins.operator_v1 import Operator
from tests.cluster.stand_ins.trainer_v2 import Trainer
from tests.support.running import wait_until
from tools.crd import fetch_all
from trainer.cluster.kube.api import Api

JOB = """\
extends: rloo.yaml
rewards: [{type: python, function: "paced.py:reward"}]
train: {steps: 40, eval_every: null, device: cpu, keep_last: 1}
cluster: {volume: {claim: runs}, grace_seconds: 60}
"""

# While a file named after the run lies on the volume, steps are slow enough to disturb.
PACED = """\
import os, time
from pathlib import Path
from rewards import early_letters

def reward(**arguments):
    if Path("/data", os.environ.get("RLK_POD_RUN", "") + ".slow").exists():
        time.sleep(1)
    return early_letters(**arguments)
"""


@pytest.fixture(scope="session")
def cluster():
    if "RLK_TEST_CLUSTER" not in os.environ:
        pytest.skip("needs the one-node cluster: run `make test-cluster`")


@pytest.fixture(scope="session")
def strict(cluster):
    """A namespace at the `restricted` Pod Security level, with no operator."""
    return Namespace("strict", "restricted")


@pytest.fixture(scope="session")
def crd(cluster):
    api, kinds = Api(None, None), ("PyTorchJob", "TrainJob", "TrainingRuntime", "Workload")
    with FileLock(Path(os.environ["RLK_TEST_CLUSTER"], "crds.lock")):
        if not all(map(api.serves, kinds)):
            kubectl("apply", "--server-side", "-f", "-", manifest=schemaless_crds())
            kubectl("apply", "--server-side", *(f"--filename={path}" for path in fetch_all()))
            wait_until(lambda: all(map(api.serves, kinds)), pause=0.2)


@contextmanager
def served(namespace, *stand_ins):
    """Let stand-ins serve a namespace, unless real controllers serve them all."""
    webhooks = {
        Operator: ("Validating", ["pytorchjobs"]),
        Trainer: ("Validating", ["trainjobs", "trainingruntimes"]),
        Kueue: ("Mutating", ["jobs", "trainjobs", "pytorchjobs", "pods"]),
    }
    with ExitStack() as stack:
        for stand_in in () if HAS_REAL_CONTROLLERS else stand_ins:
            controller = stack.enter_context(stand_in(Api(None, namespace.name)))
            stack.enter_context(webhook(namespace, *webhooks[stand_in], controller.review))
        yield namespace


@pytest.fixture(scope="session")
def kubeflow(crd):
    """A namespace that Kubeflow's operator serves. Its workers' init container needs `baseline`."""
    with served(Namespace("kubeflow", "baseline"), Operator) as namespace:
        yield namespace


@pytest.fixture(scope="session")
def trainer_v2(crd):
    """A namespace at the `restricted` level, which Kubeflow Trainer 2 serves."""
    with served(Namespace("trainer", "restricted"), Trainer) as namespace:
        yield namespace


@pytest.fixture
def queued(crd):
    """A new namespace that Kueue and Trainer 2 serve, with no queue yet."""
    with served(Namespace("queued", "baseline"), Trainer, Kueue) as namespace:
        yield namespace
        namespace.kubectl("delete", "trainjobs,jobs", "--all", "--wait=false")


@pytest.fixture
def privileged(crd):
    """A new namespace in which pods may use the host's network, under every back end."""
    with served(Namespace("privileged", "privileged"), Operator, Trainer) as namespace:
        yield namespace
        namespace.kubectl("delete", "pytorchjobs,trainjobs,jobs", "--all", "--wait=false")


@pytest.fixture
def namespace_for(request):
    """Return, for a back end's name, a namespace in which the CLI uses it."""

    def find(name):
        fixture = {"job": "strict", "pytorchjob": "kubeflow", "trainjob": "trainer_v2"}[name]
        return request.getfixturevalue(fixture).using(name)

    return find


@pytest.fixture(params=["job", "pytorchjob", "trainjob"])
def backend(request, namespace_for):
    """A namespace, in which the CLI uses one back end."""
    return namespace_for(request.param)


@pytest.fixture
def job(cluster, project):
    (project / "job.yaml").write_text(JOB)
    (project / "paced.py").write_text(PACED)
    shutil.copy(os.environ["RLK_TEST_IMAGE_RECORD"], project)
    return "job.yaml"
