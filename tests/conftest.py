import pytest
from hypothesis import HealthCheck, settings

from .harness import Run

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1500)
settings.load_profile("seeded")


@pytest.fixture
def doctor(tmp_path):
    """Starts `nccl-doctor run`, and kills whatever a failed test leaves."""
    runs = []

    def start(command, *flags, **options):
        runs.append(Run(tmp_path, command, flags, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.clean_up()
