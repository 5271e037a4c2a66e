package lab

// ListenNowhere stops the host's Dial from having the outside listen on the port,
// so that the outside's Echo can.
func (h *Host) ListenNowhere() { h.outside = nil }
