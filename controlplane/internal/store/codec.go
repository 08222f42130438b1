package store

// Encode returns the stored form of a state, for stores in other packages.
func Encode(state *State) ([]byte, error) { return format.Encode(state) }

// Decode reads what Encode wrote.
func Decode(data []byte) (*State, error) { return decode(data) }
