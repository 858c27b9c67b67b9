"""The HTTP server.

`routes` turns a request's body into a reply and knows nothing of HTTP, so that a file of requests
can go through it too. `app`, `transport`, `guards` and `running` put it on a socket.
"""
