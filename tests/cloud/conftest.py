from tests.cloud.fixtures import bucket, storage

__all__ = ["bucket", "storage"]
