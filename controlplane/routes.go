package controlplane

import (
	"context"
	"errors"
	"net/http"

	"fairlead/internal/api"
	"fairlead/internal/api/server"
	"fairlead/internal/decide"
)

//go:generate go test . -run TestOpenAPIFileIsUpToDate -update

func (c *conductor) routes() map[string]http.Handler {
	return map[string]http.Handler{
		api.RoutePage:          http.HandlerFunc(c.page),
		api.RouteStatus:        handle(c.status),
		api.RouteProgress:      handle(c.progress),
		api.RouteFilter:        handle(c.filter),
		api.RouteHistory:       handle(c.history),
		api.RouteExport:        server.HandleBytes(0, c.export),
		api.RoutePlan:          handle(c.plan),
		api.RoutePlanPart:      handle(c.plan),
		api.RouteApply:         handle(c.apply),
		api.RouteApplyPart:     handle(c.apply),
		api.RouteRollback:      handle(c.rollback),
		api.RouteAddBackend:    handle(c.addBackend),
		api.RouteRemoveBackend: handle(c.removeBackend),
		api.RouteDrain:         handle(c.drain),
		api.RouteUndrain:       handle(c.undrain),
		api.RouteForget:        handle(c.forget),
		api.RouteStage:         handle(c.stage),
		api.RoutePlanStage:     handle(c.planStage),
		api.RouteRekey:         handle(c.rekey),
		api.RouteAddRule:       handle(c.addRule),
		api.RouteRemoveRule:    handle(c.removeRule),
		api.RouteReport:        handle(c.report),
		api.RouteReports:       server.Stream(c.active, c.reportStream),
		api.RouteSnapshot:      server.HandleBytes(0, c.poll),
		api.RouteOffer:         server.HandleBytes(api.MaxSnapshotSize, c.offer),
	}
}

func (c *conductor) handler() http.Handler {
	mux := http.NewServeMux()
	for route, handler := range c.routes() {
		mux.Handle(route, handler)
	}
	return mux
}

// jsonRoute keeps the types of a handler's messages, from which the OpenAPI file is made.
type jsonRoute[Request, Response any] struct{ http.Handler }

func handle[Request, Response any](f func(context.Context, *Request) (Response, error)) http.Handler {
	return jsonRoute[Request, Response]{server.Handle(func(ctx context.Context, r *Request) (Response, error) {
		response, err := f(ctx, r)
		return response, withStatus(err)
	})}
}

var statusCodes = map[decide.Grounds]int{
	decide.Invalid:   http.StatusBadRequest,
	decide.Unknown:   http.StatusNotFound,
	decide.Guarded:   api.StatusRefused,
	decide.Foreign:   http.StatusForbidden,
	decide.Forbidden: http.StatusForbidden,
	decide.Early:     http.StatusServiceUnavailable,
}

// withStatus gives a decision's refusal its HTTP status code.
func withStatus(err error) error {
	if refusal, ok := errors.AsType[*decide.Refusal](err); ok {
		return api.Errorf(statusCodes[refusal.Grounds], "%v", refusal)
	}
	return err
}
