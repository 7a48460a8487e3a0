"""An HTTP client that sends the same requests as the page of `harness serve`."""

import http.client
import json
import uuid
from urllib.parse import urlsplit

SERVE_OPTIONS = {"data": "toy", "port": 0, "background": True}


def send_request(url, path, body=None, **headers):
    """Return the response to a POST of `body` as JSON, or to a GET if there is no body."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    content = body and json.dumps(body)
    method = "POST" if body else "GET"
    connection.request(method, path, content, {"Content-Type": "application/json", **headers})
    return connection.getresponse()


def submit_comment(url, text, **headers):
    """Return the response, and the session hash whose event stream carries the cards."""
    session_hash = uuid.uuid4().hex
    body = {"data": [text], "fn_index": 0, "session_hash": session_hash}
    return send_request(url, "/gradio_api/queue/join", body, **headers), session_hash


def open_event_stream(url, session_hash):
    return send_request(url, f"/gradio_api/queue/data?session_hash={session_hash}")


def label_comment(url, text):
    """Submit a comment, and return the text of all its events."""
    _, session_hash = submit_comment(url, text)
    events = ""
    for line in open_event_stream(url, session_hash):
        events += line.decode()
        if b"process_completed" in line:
            return events
    raise AssertionError(events)
