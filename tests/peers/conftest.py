import os

# Read by the peers as they are imported: no usage reports, and one thread each.
for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "OMP_NUM_THREADS"):
    os.environ[name] = "1"
