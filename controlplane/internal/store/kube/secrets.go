package kube

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/envelope"
)

const (
	// partSize leaves room below the 1 MiB that a Secret may hold.
	partSize         = 768 << 10
	annotationWriter = prefix + "writer"
	labelPart        = prefix + "state-part"
	keyData          = "data"
	keyParts         = "parts"
)

// stateSecrets is one term's access to the stored state.
//
// The head is a Secret with the start of the compressed state, and the names of the Secrets that hold any more. Those
// parts are written first, under fresh names, so one write to the head commits all. That write is conditional on the
// head's version, and each term starts by changing it, which fences off all earlier terms however long they pause.
type stateSecrets struct {
	secrets objects[corev1.Secret, *corev1.Secret]
	owner   *candidate
	active  context.Context
	end     context.CancelCauseFunc

	mu   sync.Mutex
	head *corev1.Secret
	// stored is the checksum of the state, if that is known.
	stored string
	// stale names the parts to delete once the head is known not to need them.
	stale []string
}

func partsOf(head *corev1.Secret) []string { return strings.Fields(string(head.Data[keyParts])) }

// claim makes the head this term's.
func (s *stateSecrets) claim(ctx context.Context) error {
	head, err := s.secrets.get(ctx, stateName)
	if err != nil {
		return err
	}
	var parts corev1.SecretList
	if err := s.secrets.request("GET").Param("labelSelector", labelPart).Do(ctx).Into(&parts); err != nil {
		return err
	}
	// The Lease is looked at after the head. So a successor's claim either fails this look, or changes the head later.
	if _, err := s.owner.own(ctx); err != nil {
		return err
	}
	metav1.SetMetaDataAnnotation(&head.ObjectMeta, annotationWriter, s.owner.id)
	if err := s.secrets.put(ctx, head); err != nil {
		return err
	}
	s.head, s.stored = head, ""
	for _, part := range parts.Items {
		s.stale = append(s.stale, part.Name)
	}
	s.sweep(ctx)
	return nil
}

// sweep deletes the stale parts that the head, just written, does not name.
func (s *stateSecrets) sweep(ctx context.Context) {
	needed := partsOf(s.head)
	s.stale = s.discard(ctx, slices.DeleteFunc(s.stale, func(name string) bool { return slices.Contains(needed, name) }))
}

// discard deletes parts, and returns those that are left.
func (s *stateSecrets) discard(ctx context.Context, names []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return s.secrets.delete(ctx, name) == nil })
}

// read returns the state's encoding, or nil if there is none.
func (s *stateSecrets) read(ctx context.Context) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	packed := slices.Clone(s.head.Data[keyData])
	if len(packed) == 0 {
		return nil, nil
	}
	for _, name := range partsOf(s.head) {
		part, err := s.secrets.get(ctx, name)
		if err != nil {
			return nil, err
		}
		packed = append(packed, part.Data[keyData]...)
	}
	var data []byte
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err == nil {
		data, err = io.ReadAll(r)
	}
	if err != nil {
		return nil, fmt.Errorf("it is %w, or lacks a part: %w", envelope.ErrDamaged, err)
	}
	s.stored = envelope.Checksum(data)
	return data, nil
}

func (s *stateSecrets) write(ctx context.Context, data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.active.Err() != nil {
		return store.ErrDeposed
	}
	checksum := envelope.Checksum(data)
	if checksum == s.stored {
		return nil
	}
	var packed bytes.Buffer
	// None of these fails with a valid level and a buffer.
	w, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
	_, _ = w.Write(data)
	_ = w.Close()
	pieces := slices.Collect(slices.Chunk(packed.Bytes(), partSize))

	names, err := s.writeParts(ctx, pieces[1:])
	if err != nil {
		s.stale = append(s.stale, s.discard(ctx, names)...)
		return err
	}
	// A write that fails may still have happened, so for now the head may need the old parts or the new.
	s.stored, s.stale = "", slices.Concat(s.stale, partsOf(s.head), names)
	err = s.commit(ctx, map[string][]byte{keyData: pieces[0], keyParts: []byte(strings.Join(names, "\n"))})
	if errors.Is(err, store.ErrDeposed) {
		s.end(err)
	}
	if err != nil {
		return err
	}
	s.stored = checksum
	s.sweep(ctx)
	return nil
}

func (s *stateSecrets) writeParts(ctx context.Context, pieces [][]byte) (names []string, _ error) {
	id := strings.ToLower(rand.Text()[:12])
	for i, piece := range pieces {
		names = append(names, fmt.Sprintf("%s-%s-%d", stateName, id, i+1))
		err := s.secrets.put(ctx, &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: names[i], Labels: map[string]string{labelPart: id}},
			Data:       map[string][]byte{keyData: piece},
		})
		if err != nil {
			return names, err
		}
	}
	return names, nil
}

func (s *stateSecrets) commit(ctx context.Context, data map[string][]byte) error {
	put := func(head corev1.Secret) error {
		head.Data = data
		err := s.secrets.put(ctx, &head)
		if err == nil {
			s.head = &head
		}
		return err
	}
	if err := put(*s.head); !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		return err
	}
	// Besides a successor, the cause may be a write of ours whose answer was lost, or someone who labels or deletes Secrets.
	head, err := s.secrets.get(ctx, stateName)
	if err != nil {
		return err
	}
	if head.Annotations[annotationWriter] != s.owner.id {
		if _, err := s.owner.own(ctx); err != nil {
			return err
		}
		metav1.SetMetaDataAnnotation(&head.ObjectMeta, annotationWriter, s.owner.id)
	}
	return put(*head)
}
