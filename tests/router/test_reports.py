import pytest

from manylora.router.reports import read_gauges, read_listing

QUEUES = """# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="m"} 2.0
vllm:num_requests_running{engine="1",model_name="m"} 3.0
vllm:num_requests_waiting{engine="0",model_name="m"} 1.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 40.0
"""
ACTIVE = """vllm:lora_requests_info{max_lora="4",running_lora_adapters="old",\
waiting_lora_adapters="old"} 1.70e+09
vllm:lora_requests_info{max_lora="4",running_lora_adapters="a, q\\"} 9",\
waiting_lora_adapters=""} 1.72e+09
vllm:lora_requests_info{max_lora="4",running_lora_adapters="",waiting_lora_adapters=""} 1.71e+09
"""


def test_vllm_engines_are_summed_and_its_newest_series_is_not_taken_for_residency():
    gauges = read_gauges(QUEUES + ACTIVE, native=False)
    assert (gauges.running, gauges.waiting, gauges.slots) == (5, 1, 4)
    assert (gauges.active, gauges.resident) == (["a", 'q"} 9'], None)
    assert read_gauges(QUEUES + ACTIVE, native=True).resident == gauges.active


def test_the_residency_gauges_count_only_the_gpu():
    loaded = 'vllm:lora_adapter_loaded{{adapter_name="{}",level="{}"}} {}\n'.format
    text = QUEUES + loaded("a", "gpu", 1) + loaded("b", "cpu", 1) + loaded("c", "gpu", 0)
    assert read_gauges(text, native=False).resident == ["a"]
    assert (
        read_gauges(QUEUES + "vllm:num_gpu_loaded_lora_adapters 0\n", native=False).resident == []
    )


@pytest.mark.parametrize(
    "text", ["", "<html>", QUEUES.replace("2.0", "NaN"), QUEUES.replace("2.0", "two")]
)
def test_unusable_metrics_are_an_error_and_not_zeros(text):
    with pytest.raises(ValueError):
        read_gauges(text, native=False)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"data": [1]}'])
def test_an_unusable_listing_is_an_error(body):
    with pytest.raises(ValueError):
        read_listing(body, None)
