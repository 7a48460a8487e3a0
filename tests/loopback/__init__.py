"""A mock server on loopback that implements OpenAI's and Anthropic's APIs for the real SDKs."""

from tests.loopback.responses import MockResponse, ReceivedRequest, make_error_response
from tests.loopback.server import LoopbackServer, RateLimit

__all__ = ["LoopbackServer", "MockResponse", "RateLimit", "ReceivedRequest", "make_error_response"]
