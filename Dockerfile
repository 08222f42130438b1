# The image for deploy/kubernetes. It has no iptables, so its agent runs XDP alone.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags=-s -o /fairlead ./cmd/fairlead

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /fairlead /usr/bin/fairlead
COPY LICENSE /usr/share/doc/fairlead/
ENV PATH=/usr/bin
ENTRYPOINT ["fairlead"]
