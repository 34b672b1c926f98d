"""What pytorch_suite.py knows of PyTorch 2.4's tests on the simulator, under torch 2.16."""

# These take minutes on a CPU.
TOO_SLOW = {
    "test_allocator_fuzz",
    "test_cpp_memory_snapshot_pickle",
    "test_cublas_multiple_threads_same_device",
    "test_cudnn_multiple_threads_same_device",
    "test_cusparse_multiple_threads_same_device",
}

# These assert that queued work has not finished yet, so they run under `simulator.lag()`.
NEED_LAG = {
    "test_caching_pinned_memory_multi_gpu",
    "test_events",
    "test_events_multi_gpu_elapsed_time",
    "test_events_multi_gpu_query",
    "test_events_wait",
    "test_streams_multi_gpu_query",
    "test_to_non_blocking",
}

# Each cause, and a pattern for the names of the tests that it fails.
CAUSES = {
    "torch has changed: torch.jit.script is gone": "test_(autocast_cat_jit|memory_snapshot_script)",
    "torch has changed: its precision flags have other values, or must be restored another way": (
        "test_(cublas_allow_.*|float32_matmul_precision)_get_set"
    ),
    "torch has changed: a graph takes other blocks for its generators' state": (
        "test_graph_memory_stats_and_use_result_after_destroy_graph"
        "|test_memory_stats_of_multiple_generators_and_graphs"
    ),
    "torch has changed: an unknown setting is a ValueError": "test_allocator_settings",
    "torch has changed: _cuda_endAllocateCurrentStreamToPool is gone": (
        "test_allocate_in_thread_to_pool"
    ),
    "torch has changed: FSDP's private classes and functions take other arguments": (
        "test_all_gather_fp32|test_reduce_scatter_fp(16|32)|test_managed_(modules|states)_.*"
    ),
    "torch has changed: a mesh has another repr and other private fields": (
        "test_invalid_mesh_ndim|test_[12]d_process_group_init"
    ),
    "torch has changed: FSDP shards by strides, reshards its root, and checks offloaded state": (
        "test_shard_dtensor_parameters|test_param_registration_after_forward"
        "|test_1d_state_dict_cpu_offload"
    ),
    "torch has changed: its own later copy allows FSDP's backward pass one more gathered block": (
        "test_fully_shard_training_memory"
    ),
    "torch has changed: the ranks' processes import a module that has moved": (
        "test_raise_not_implemented_state_dict_if_2d"
    ),
    "the simulator has no time, so streams neither race nor overlap": (
        "test_graph_concurrent_replay|test_stream_event_nogil"
    ),
    "it reads a graph's output before any replay, which is marked unknown; the rest passes": (
        "test_graph_rng_distributions"
    ),
    "it reads values above the value limit, which are marked": (
        "test_streaming_backwards_device_transfer"
    ),
    "the simulator's random data overflow fp16, and a fused step that is skipped leaves its "
    "gradients scaled": "test_grad_scaling_autocast_fused_optimizers_Ada.*",
}
