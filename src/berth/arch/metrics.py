"""The multiarch-tuning-operator's metrics, under its names and with its buckets."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, *(tenths / 10 for tenths in range(1, 11)), 2, 4)


def _seconds(name: str, documentation: str) -> Histogram:
    return Histogram(f"mto_{name}_seconds", documentation, buckets=_BUCKETS)


WEBHOOK_SEEN = Counter("mto_ppo_wh_pods_processed_total", "New pods that the webhook saw, dry runs aside.")
WEBHOOK_GATED = Counter("mto_ppo_wh_pods_gated_total", "Pods that the webhook gated, dry runs aside.")
WEBHOOK_TIME = _seconds("ppo_wh_response_time", "Time that the webhook took over a pod.")

RELEASED = Counter("mto_ppo_ctrl_processed_pods_total", "Pods whose gate the controller removed.")
FAILED_TRIES = Counter("mto_ppo_ctrl_failed_image_inspection_total", "Tries in which a pod had an unreadable image.")
GATED = Gauge("mto_ppo_pods_gated", "Pods that have the gate now. Standbys report 0.")
RECONCILE_TIME = _seconds("ppo_ctrl_time_to_process_pod", "Time that one look at a gated pod took, writing included.")
GATED_TIME = _seconds("ppo_ctrl_time_to_process_gated_pod", "Time from first seeing a gated pod to its release.")
POD_INSPECTION_TIME = _seconds("ppo_ctrl_time_to_inspect_pod_images", "Time that one try at a pod's images took.")
IMAGE_TIME = _seconds("ppo_ctrl_time_to_inspect_image", "Time to find one image's architectures.")

CACHE_SIZE = Gauge("mto_inspection_cache_size", "Answers in the image cache.")
CACHE_HIT_TIME = _seconds("cache_hit_processing_duration", "Time to answer for an image that was cached.")
CACHE_MISS_TIME = _seconds("cache_miss_processing_duration", "Time to answer for an image that was not cached.")

ESCALATOR_FOUND = Gauge("berth_arch_escalator_found", "1 while stock Escalator seems to run in this cluster.")


def observe_image(hit: bool, seconds: float) -> None:
    IMAGE_TIME.observe(seconds)
    (CACHE_HIT_TIME if hit else CACHE_MISS_TIME).observe(seconds)
