from tests.cloud.fixtures import bucket, emulated_storage, storage

__all__ = ["bucket", "emulated_storage", "storage"]
