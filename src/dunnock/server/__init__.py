"""The HTTP server: transport and guards here, and a folder of routes for each dialect.

A route turns a body into a reply and knows nothing of HTTP, so a file of requests can go through it
too. `app`, `transport`, `guards`, `connection` and `running` put the routes on a socket.
"""
