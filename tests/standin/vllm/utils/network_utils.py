def get_ip():
    return "127.0.0.1"


get_open_port = None
