"""The real client, of any version, pointed at a service on loopback."""

from google.auth.credentials import AnonymousCredentials
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuRestTransport

_REAL_CLIENT = tpu_v2.TpuClient


def client(host, transport):
    assert transport == "rest"
    return _REAL_CLIENT(transport=TpuRestTransport(host=host, url_scheme="http", credentials=AnonymousCredentials()))
