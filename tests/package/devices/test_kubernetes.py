import pytest

from sledger.devices.dcgm import scrape
from sledger.errors import UnreachableError
from sledger.holders.kubernetes import namespaces
from tests.support.devices import serve_folder
from tests.support.shared import shared

A, B = 'namespace="a",pod="p"', 'namespace="b",pod="q"'


@pytest.fixture
def read(tmp_path):
    """A made-up page, on which GPU 0 has a series for each set of labels and `a` holds GPU 1."""

    def holders(*labels, other=A, trust_idle=False, skip_shared=False):
        boards = [*((0, text) for text in labels), (1, other)]
        lines = [f'DCGM_FI_DEV_GPU_TEMP{{UUID="GPU-{gpu}",{text}}} 30' for gpu, text in boards]
        (tmp_path / "metrics").write_text("\n".join(lines))
        return namespaces(scrape(url), ["gpu-0", "gpu-1"], trust_idle=trust_idle, skip_shared=skip_shared)

    with serve_folder(tmp_path) as url:
        yield holders


def test_namespaces__recordings__give_the_expected_holder_alone(pod_row):
    with serve_folder(shared("devices")) as url:
        page = scrape(f"{url}/{pod_row['file']}")
    uuids = {f"gpu {series.labels['gpu']}": series.labels["UUID"].lower() for series in page}

    held = namespaces(page, list(uuids.values()), trust_idle=False, skip_shared=False)

    assert held == {uuids[pod_row["selector"]]: pod_row["value"].partition("/")[0]}


@pytest.mark.parametrize(
    "labels",
    [
        ['pod_namespace="b",pod_name="q"'],
        [B, 'namespace="b",pod="r"', 'pod=""'],
        [f'GPU_I_ID="1",{B}', f'GPU_I_ID="2",{B}'],
    ],
)
def test_namespaces__one_namespace_on_the_whole_board__holds_it(read, labels):
    assert read(*labels) == {"gpu-0": "b", "gpu-1": "a"}


@pytest.mark.parametrize(
    "labels", [[A, B], [f'GPU_I_ID="1",{A}', f'GPU_I_ID="2",{B}'], [f'GPU_I_ID="1",{A}', 'GPU_I_ID="2"']]
)
def test_namespaces__board_shared_or_held_in_part__is_unknown_unless_skipped(read, labels):
    with pytest.raises(UnreachableError, match="gpu-0 is shared"):
        read(*labels)
    assert read(*labels, skip_shared=True) == {"gpu-1": "a"}


@pytest.mark.parametrize("idle", ['gpu="0"', 'namespace="",pod=""'])
def test_namespaces__no_pod_anywhere__is_unknown_unless_trusted(read, idle):
    with pytest.raises(UnreachableError, match="Kubernetes mode off"):
        read(idle, other=idle)
    assert read(idle, other=idle, trust_idle=True) == {}


@pytest.mark.parametrize(
    ("labels", "said"), [([], "does not list gpu-0"), (['pod="p"'], "without its namespace")]
)
def test_namespaces__partial_page__is_unknown(read, labels, said):
    with pytest.raises(UnreachableError, match=said):
        read(*labels, trust_idle=True, skip_shared=True)
