from nccl_doctor.model import Verdict
from nccl_doctor.report.metrics import JobState, render


def samples(state):
    return [line for line in render(state, {"run": "a1"}).splitlines() if not line.startswith("#")]


def test_a_host_name_cannot_break_out_of_its_label():
    verdict = Verdict(kind="network", confidence="likely", summary="", hosts=['a"} 1\nb\\'], cause="machine")
    assert samples(JobState(True, verdict, 41.6, 1798761600.0)) == [
        'nccl_doctor_running{run="a1"} 1',
        'nccl_doctor_stalled{run="a1"} 1',
        'nccl_doctor_stall_seconds{run="a1"} 42',
        'nccl_doctor_verdict_info{run="a1",kind="network",cause="machine",confidence="likely"} 1',
        r'nccl_doctor_implicated_host{run="a1",host="a\"} 1\nb\\",cause="machine"} 1',
        'nccl_doctor_stragglers{run="a1"} 0',
        'nccl_doctor_updated_timestamp_seconds{run="a1"} 1798761600',
    ]


def test_a_pause_that_is_not_reported_is_no_stall():
    assert 'nccl_doctor_stall_seconds{run="a1"} 0' in samples(JobState(True, None, 12.0, 0.0))
