# Made from the conductor's routes by `make generate`.
components:
  responses:
    refusal:
      content:
        application/json:
          schema:
            $ref: '#/components/schemas/api.Error'
      description: '400: not valid. 401: no known caller. 403: beyond the caller''s
        rights. 404: no such name. 412: refused by a guard, or by if_revision. 413:
        too large. 429: too many requests. 502, 503: no active conductor, or the change
        cannot be stored.'
  schemas:
    api.AddRuleRequest:
      properties:
        for:
          description: Nanoseconds.
          format: int64
          type: integer
        rule:
          properties:
            destinations:
              items:
                type: string
              nullable: true
              type: array
            expires:
              format: date-time
              type: string
            flags:
              type: string
            fragments:
              type: boolean
            max_length:
              maximum: 65535
              minimum: 0
              type: integer
            min_length:
              maximum: 65535
              minimum: 0
              type: integer
            name:
              type: string
            not_flags:
              type: string
            payload:
              properties:
                bytes:
                  type: string
                mask:
                  type: string
                offset:
                  maximum: 65535
                  minimum: 0
                  type: integer
              type: object
            ports:
              items:
                properties:
                  first:
                    maximum: 65535
                    minimum: 0
                    type: integer
                  last:
                    maximum: 65535
                    minimum: 0
                    type: integer
                type: object
              nullable: true
              type: array
            protocol:
              type: string
            rate:
              maximum: 4294967295
              minimum: 0
              type: integer
            source_ports:
              items:
                properties:
                  first:
                    maximum: 65535
                    minimum: 0
                    type: integer
                  last:
                    maximum: 65535
                    minimum: 0
                    type: integer
                type: object
              nullable: true
              type: array
            sources:
              items:
                type: string
              nullable: true
              type: array
          type: object
      type: object
    api.BackendRequest:
      properties:
        address:
          type: string
        backup:
          nullable: true
          type: boolean
        force:
          type: boolean
        name:
          type: string
        service:
          type: string
        weight:
          maximum: 4294967295
          minimum: 0
          nullable: true
          type: integer
      type: object
    api.Error:
      properties:
        error:
          type: string
      type: object
    api.Export:
      properties:
        content:
          type: string
        part:
          type: string
        revision:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
      type: object
    api.Filter:
      properties:
        balancers:
          type: integer
        rules:
          items:
            properties:
              balancers:
                type: integer
              destinations:
                items:
                  type: string
                nullable: true
                type: array
              dropped:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              dropped_bytes:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              expires:
                format: date-time
                type: string
              flags:
                type: string
              fragments:
                type: boolean
              in_file:
                type: boolean
              max_length:
                maximum: 65535
                minimum: 0
                type: integer
              min_length:
                maximum: 65535
                minimum: 0
                type: integer
              name:
                type: string
              not_flags:
                type: string
              passed:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              payload:
                properties:
                  bytes:
                    type: string
                  mask:
                    type: string
                  offset:
                    maximum: 65535
                    minimum: 0
                    type: integer
                type: object
              ports:
                items:
                  properties:
                    first:
                      maximum: 65535
                      minimum: 0
                      type: integer
                    last:
                      maximum: 65535
                      minimum: 0
                      type: integer
                  type: object
                nullable: true
                type: array
              protocol:
                type: string
              rate:
                maximum: 4294967295
                minimum: 0
                type: integer
              source_ports:
                items:
                  properties:
                    first:
                      maximum: 65535
                      minimum: 0
                      type: integer
                    last:
                      maximum: 65535
                      minimum: 0
                      type: integer
                  type: object
                nullable: true
                type: array
              sources:
                items:
                  type: string
                nullable: true
                type: array
            type: object
          nullable: true
          type: array
      type: object
    api.ForgetRequest:
      properties:
        host:
          type: string
      type: object
    api.History:
      properties:
        revisions:
          items:
            properties:
              actor:
                type: string
              kind:
                type: string
              part:
                type: string
              revision:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              summary:
                type: string
              time:
                format: date-time
                type: string
              undoes:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
            type: object
          nullable: true
          type: array
      type: object
    api.Outcome:
      properties:
        applied:
          type: boolean
        at_risk:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        changed:
          type: boolean
        hitless:
          type: boolean
        overrides:
          properties:
            drains:
              items:
                properties:
                  deadline:
                    format: date-time
                    type: string
                  host:
                    type: string
                  reason:
                    type: string
                  role:
                    type: string
                  service:
                    type: string
                  since:
                    format: date-time
                    type: string
                type: object
              nullable: true
              type: array
            rules:
              items:
                properties:
                  destinations:
                    items:
                      type: string
                    nullable: true
                    type: array
                  expires:
                    format: date-time
                    type: string
                  flags:
                    type: string
                  fragments:
                    type: boolean
                  max_length:
                    maximum: 65535
                    minimum: 0
                    type: integer
                  min_length:
                    maximum: 65535
                    minimum: 0
                    type: integer
                  name:
                    type: string
                  not_flags:
                    type: string
                  payload:
                    properties:
                      bytes:
                        type: string
                      mask:
                        type: string
                      offset:
                        maximum: 65535
                        minimum: 0
                        type: integer
                    type: object
                  ports:
                    items:
                      properties:
                        first:
                          maximum: 65535
                          minimum: 0
                          type: integer
                        last:
                          maximum: 65535
                          minimum: 0
                          type: integer
                      type: object
                    nullable: true
                    type: array
                  protocol:
                    type: string
                  rate:
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  source_ports:
                    items:
                      properties:
                        first:
                          maximum: 65535
                          minimum: 0
                          type: integer
                        last:
                          maximum: 65535
                          minimum: 0
                          type: integer
                      type: object
                    nullable: true
                    type: array
                  sources:
                    items:
                      type: string
                    nullable: true
                    type: array
                type: object
              nullable: true
              type: array
            stages:
              items:
                properties:
                  canary:
                    items:
                      type: string
                    nullable: true
                    type: array
                  service:
                    type: string
                  stage:
                    type: string
                type: object
              nullable: true
              type: array
          type: object
        part:
          type: string
        refusals:
          items:
            type: string
          nullable: true
          type: array
        revision:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        sequence:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        services:
          items:
            properties:
              at_risk:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              carried:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              changes:
                items:
                  type: string
                nullable: true
                type: array
              moved:
                format: double
                type: number
              name:
                type: string
              note:
                type: string
              risk:
                type: string
            type: object
          nullable: true
          type: array
        site:
          items:
            type: string
          nullable: true
          type: array
      type: object
    api.Progress:
      properties:
        abandoned:
          items:
            type: string
          nullable: true
          type: array
        behind:
          items:
            type: string
          nullable: true
          type: array
        drains:
          items:
            properties:
              at_most:
                type: boolean
              connections:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              deadline:
                format: date-time
                type: string
              done:
                type: boolean
              evicted:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              expired:
                type: boolean
              host:
                type: string
              overdue:
                type: boolean
              pinned:
                type: integer
              reason:
                type: string
              role:
                type: string
              service:
                type: string
              since:
                format: date-time
                type: string
              waiting:
                type: string
            type: object
          nullable: true
          type: array
        sequence:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        services:
          additionalProperties:
            properties:
              held:
                type: boolean
              moving:
                type: integer
              pinned:
                type: integer
              unchecked:
                type: boolean
              waiting:
                type: string
            type: object
          nullable: true
          type: object
        settled:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
      type: object
    api.Proposal:
      properties:
        content:
          format: byte
          nullable: true
          type: string
        force:
          type: boolean
        if_revision:
          maximum: 1.8446744073709552e+19
          minimum: 0
          nullable: true
          type: integer
        name:
          type: string
        part:
          type: string
        take:
          type: boolean
      type: object
    api.RekeyRequest:
      properties:
        force:
          type: boolean
      type: object
    api.RemoveRuleRequest:
      properties:
        name:
          type: string
      type: object
    api.RollbackRequest:
      properties:
        force:
          type: boolean
        if_revision:
          maximum: 1.8446744073709552e+19
          minimum: 0
          nullable: true
          type: integer
        part:
          type: string
        revision:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
      type: object
    api.Status:
      properties:
        agents:
          items:
            properties:
              addresses:
                items:
                  type: string
                nullable: true
                type: array
              applied:
                properties:
                  origin:
                    type: string
                  sequence:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                type: object
              clock:
                format: date-time
                type: string
              closed:
                items:
                  properties:
                    backend:
                      type: string
                    flow:
                      properties:
                        client:
                          type: string
                        protocol:
                          type: string
                        vip:
                          type: string
                      type: object
                    heard:
                      format: date-time
                      type: string
                  type: object
                nullable: true
                type: array
              diverged:
                type: string
              drift:
                additionalProperties:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              drops:
                additionalProperties:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              engines:
                items:
                  type: string
                nullable: true
                type: array
              features:
                items:
                  type: string
                nullable: true
                type: array
              lingering:
                type: boolean
              load:
                format: double
                nullable: true
                type: number
              name:
                type: string
              own_view:
                type: boolean
              peerless:
                type: boolean
              peers:
                items:
                  properties:
                    address:
                      type: string
                    advertised:
                      type: integer
                    bfd:
                      type: string
                    bfd_failures:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    group:
                      type: string
                    interface:
                      type: string
                    problem:
                      type: string
                    received:
                      type: integer
                    state:
                      type: string
                  type: object
                nullable: true
                type: array
              probes:
                properties:
                  answering:
                    type: boolean
                  sequence:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  silent:
                    items:
                      type: string
                    nullable: true
                    type: array
                  unanswered:
                    items:
                      type: string
                    nullable: true
                    type: array
                type: object
              problems:
                items:
                  type: string
                nullable: true
                type: array
              receiving:
                items:
                  type: string
                nullable: true
                type: array
              roles:
                items:
                  type: string
                nullable: true
                type: array
              rules:
                additionalProperties:
                  properties:
                    dropped:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    dropped_bytes:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    passed:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                  type: object
                nullable: true
                type: object
              run:
                type: string
              seen:
                format: date-time
                type: string
              serial:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              services:
                items:
                  properties:
                    announced:
                      type: boolean
                    bytes:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    engine:
                      type: string
                    entries:
                      additionalProperties:
                        maximum: 1.8446744073709552e+19
                        minimum: 0
                        type: integer
                      nullable: true
                      type: object
                    entries_by_address:
                      additionalProperties:
                        maximum: 1.8446744073709552e+19
                        minimum: 0
                        type: integer
                      nullable: true
                      type: object
                    error:
                      type: string
                    name:
                      type: string
                    note:
                      type: string
                    old_entries:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    packets:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    stand_ins_for:
                      items:
                        type: string
                      nullable: true
                      type: array
                    trouble:
                      type: string
                    waited_for:
                      items:
                        properties:
                          backend:
                            type: string
                          flow:
                            properties:
                              client:
                                type: string
                              protocol:
                                type: string
                              vip:
                                type: string
                            type: object
                          heard:
                            format: date-time
                            type: string
                        type: object
                      nullable: true
                      type: array
                  type: object
                nullable: true
                type: array
              silent:
                type: boolean
              sources:
                items:
                  type: string
                nullable: true
                type: array
              synced:
                type: boolean
              usage:
                nullable: true
                properties:
                  current:
                    additionalProperties:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    nullable: true
                    type: object
                  other:
                    additionalProperties:
                      additionalProperties:
                        maximum: 4294967295
                        minimum: 0
                        type: integer
                      nullable: true
                      type: object
                    nullable: true
                    type: object
                  services:
                    additionalProperties:
                      additionalProperties:
                        maximum: 4294967295
                        minimum: 0
                        type: integer
                      nullable: true
                      type: object
                    nullable: true
                    type: object
                  settled:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  strays:
                    additionalProperties:
                      additionalProperties:
                        maximum: 4294967295
                        minimum: 0
                        type: integer
                      nullable: true
                      type: object
                    nullable: true
                    type: object
                type: object
              verdicts:
                additionalProperties:
                  properties:
                    cause:
                      type: string
                    since:
                      format: date-time
                      type: string
                    state:
                      type: string
                    suspect:
                      type: boolean
                    unproven:
                      type: boolean
                  type: object
                nullable: true
                type: object
              version:
                type: string
            type: object
          nullable: true
          type: array
        drains:
          items:
            properties:
              at_most:
                type: boolean
              connections:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              deadline:
                format: date-time
                type: string
              done:
                type: boolean
              evicted:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              expired:
                type: boolean
              host:
                type: string
              overdue:
                type: boolean
              pinned:
                type: integer
              reason:
                type: string
              role:
                type: string
              service:
                type: string
              since:
                format: date-time
                type: string
              waiting:
                type: string
            type: object
          nullable: true
          type: array
        history:
          items:
            properties:
              created:
                format: date-time
                type: string
              origin:
                type: string
              reason:
                type: string
              sequence:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
            type: object
          nullable: true
          type: array
        revision:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        services:
          items:
            properties:
              addresses:
                items:
                  type: string
                nullable: true
                type: array
              announce:
                properties:
                  aggregate:
                    items:
                      type: string
                    nullable: true
                    type: array
                  communities:
                    items:
                      type: string
                    nullable: true
                    type: array
                  local_pref:
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  peers:
                    items:
                      type: string
                    nullable: true
                    type: array
                type: object
              backends:
                items:
                  properties:
                    address:
                      type: string
                    agent:
                      type: boolean
                    backup:
                      type: boolean
                    cause:
                      type: string
                    connections:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    drain:
                      properties:
                        at_most:
                          type: boolean
                        deadline:
                          format: date-time
                          type: string
                        done:
                          type: boolean
                        evicted:
                          maximum: 1.8446744073709552e+19
                          minimum: 0
                          type: integer
                        expired:
                          type: boolean
                        sequence:
                          maximum: 1.8446744073709552e+19
                          minimum: 0
                          type: integer
                        since:
                          format: date-time
                          type: string
                      type: object
                    health:
                      type: string
                    holder:
                      format: double
                      type: number
                    load:
                      format: double
                      nullable: true
                      type: number
                    name:
                      type: string
                    previous:
                      format: double
                      type: number
                    share:
                      format: double
                      type: number
                    slow_start:
                      properties:
                        percent:
                          maximum: 255
                          minimum: 0
                          type: integer
                        since:
                          format: date-time
                          type: string
                      type: object
                    state:
                      type: string
                    weight:
                      maximum: 4294967295
                      minimum: 0
                      type: integer
                  type: object
                nullable: true
                type: array
              buckets:
                type: integer
              canary:
                items:
                  type: string
                nullable: true
                type: array
              clients:
                items:
                  type: string
                nullable: true
                type: array
              dark:
                type: boolean
              encap:
                type: string
              engine:
                type: string
              hash:
                type: string
              held:
                type: boolean
              learning:
                type: boolean
              longest_list:
                type: integer
              moving:
                type: integer
              name:
                type: string
              no_ping:
                type: boolean
              old_table:
                type: boolean
              on_backups:
                type: boolean
              overwhelmed:
                type: boolean
              part:
                type: string
              phase:
                type: string
              pinned:
                type: integer
              ports:
                items:
                  properties:
                    first:
                      maximum: 65535
                      minimum: 0
                      type: integer
                    last:
                      maximum: 65535
                      minimum: 0
                      type: integer
                  type: object
                nullable: true
                type: array
              protocol:
                type: string
              session:
                properties:
                  length:
                    maximum: 255
                    minimum: 0
                    type: integer
                  offset:
                    maximum: 65535
                    minimum: 0
                    type: integer
                type: object
              stage:
                type: string
              strays:
                type: integer
              table:
                type: string
              two_slots:
                type: string
              udp:
                type: string
              unchecked:
                type: boolean
              waiting:
                type: string
              when_down:
                type: string
            type: object
          nullable: true
          type: array
        settled:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        site:
          type: string
        snapshot:
          properties:
            created:
              format: date-time
              type: string
            origin:
              type: string
            reason:
              type: string
            sequence:
              maximum: 1.8446744073709552e+19
              minimum: 0
              type: integer
          type: object
        stages:
          items:
            properties:
              canary:
                items:
                  type: string
                nullable: true
                type: array
              service:
                type: string
              stage:
                type: string
            type: object
          nullable: true
          type: array
        version:
          type: string
        warnings:
          items:
            type: string
          nullable: true
          type: array
      type: object
    controlplane.stored:
      properties:
        body:
          type: object
        checksum:
          type: string
        format:
          type: integer
        kind:
          type: string
      type: object
    decide.DrainRequest:
      properties:
        force:
          type: boolean
        host:
          type: string
        reason:
          type: string
        role:
          type: string
        service:
          type: string
        within:
          description: Nanoseconds.
          format: int64
          type: integer
      type: object
    decide.DrainResult:
      properties:
        changed:
          type: boolean
        drains:
          items:
            properties:
              at_most:
                type: boolean
              connections:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              deadline:
                format: date-time
                type: string
              done:
                type: boolean
              evicted:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              expired:
                type: boolean
              host:
                type: string
              overdue:
                type: boolean
              pinned:
                type: integer
              reason:
                type: string
              role:
                type: string
              service:
                type: string
              since:
                format: date-time
                type: string
              waiting:
                type: string
            type: object
          nullable: true
          type: array
        host:
          type: string
        notes:
          items:
            type: string
          nullable: true
          type: array
        services:
          items:
            type: string
          nullable: true
          type: array
      type: object
    decide.ForgetResult:
      properties:
        drains:
          type: integer
        host:
          type: string
        notes:
          items:
            type: string
          nullable: true
          type: array
      type: object
    decide.RekeyResult:
      properties:
        risks:
          items:
            type: string
          nullable: true
          type: array
        services:
          items:
            type: string
          nullable: true
          type: array
      type: object
    decide.StageResult:
      properties:
        at_risk:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        canary:
          items:
            type: string
          nullable: true
          type: array
        carried:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        changed:
          type: boolean
        risks:
          items:
            type: string
          nullable: true
          type: array
        services:
          items:
            type: string
          nullable: true
          type: array
        stage:
          type: string
      type: object
    report.Receipt:
      properties:
        applied:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        at_rest:
          type: boolean
        covered:
          type: boolean
        fresh:
          type: boolean
        labels:
          additionalProperties:
            type: string
          nullable: true
          type: object
        respite:
          description: Nanoseconds.
          format: int64
          type: integer
        settled:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        waited_for:
          items:
            properties:
              client:
                type: string
              protocol:
                type: string
              vip:
                type: string
            type: object
          nullable: true
          type: array
      type: object
    report.Report:
      properties:
        addresses:
          items:
            type: string
          nullable: true
          type: array
        applied:
          properties:
            origin:
              type: string
            sequence:
              maximum: 1.8446744073709552e+19
              minimum: 0
              type: integer
          type: object
        clock:
          format: date-time
          type: string
        closed:
          items:
            properties:
              backend:
                type: string
              flow:
                properties:
                  client:
                    type: string
                  protocol:
                    type: string
                  vip:
                    type: string
                type: object
              heard:
                format: date-time
                type: string
            type: object
          nullable: true
          type: array
        diverged:
          type: string
        drift:
          additionalProperties:
            maximum: 1.8446744073709552e+19
            minimum: 0
            type: integer
          nullable: true
          type: object
        drops:
          additionalProperties:
            maximum: 1.8446744073709552e+19
            minimum: 0
            type: integer
          nullable: true
          type: object
        engines:
          items:
            type: string
          nullable: true
          type: array
        features:
          items:
            type: string
          nullable: true
          type: array
        lingering:
          type: boolean
        load:
          format: double
          nullable: true
          type: number
        name:
          type: string
        own_view:
          type: boolean
        peerless:
          type: boolean
        peers:
          items:
            properties:
              address:
                type: string
              advertised:
                type: integer
              bfd:
                type: string
              bfd_failures:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              group:
                type: string
              interface:
                type: string
              problem:
                type: string
              received:
                type: integer
              state:
                type: string
            type: object
          nullable: true
          type: array
        probes:
          properties:
            answering:
              type: boolean
            sequence:
              maximum: 1.8446744073709552e+19
              minimum: 0
              type: integer
            silent:
              items:
                type: string
              nullable: true
              type: array
            unanswered:
              items:
                type: string
              nullable: true
              type: array
          type: object
        problems:
          items:
            type: string
          nullable: true
          type: array
        receiving:
          items:
            type: string
          nullable: true
          type: array
        roles:
          items:
            type: string
          nullable: true
          type: array
        rules:
          additionalProperties:
            properties:
              dropped:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              dropped_bytes:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              passed:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
            type: object
          nullable: true
          type: object
        run:
          type: string
        serial:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
        services:
          items:
            properties:
              announced:
                type: boolean
              bytes:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              engine:
                type: string
              entries:
                additionalProperties:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              entries_by_address:
                additionalProperties:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              error:
                type: string
              name:
                type: string
              note:
                type: string
              old_entries:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              packets:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              stand_ins_for:
                items:
                  type: string
                nullable: true
                type: array
              trouble:
                type: string
              waited_for:
                items:
                  properties:
                    backend:
                      type: string
                    flow:
                      properties:
                        client:
                          type: string
                        protocol:
                          type: string
                        vip:
                          type: string
                      type: object
                    heard:
                      format: date-time
                      type: string
                  type: object
                nullable: true
                type: array
            type: object
          nullable: true
          type: array
        sources:
          items:
            type: string
          nullable: true
          type: array
        synced:
          type: boolean
        usage:
          nullable: true
          properties:
            current:
              additionalProperties:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              nullable: true
              type: object
            other:
              additionalProperties:
                additionalProperties:
                  maximum: 4294967295
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              nullable: true
              type: object
            services:
              additionalProperties:
                additionalProperties:
                  maximum: 4294967295
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              nullable: true
              type: object
            settled:
              maximum: 1.8446744073709552e+19
              minimum: 0
              type: integer
            strays:
              additionalProperties:
                additionalProperties:
                  maximum: 4294967295
                  minimum: 0
                  type: integer
                nullable: true
                type: object
              nullable: true
              type: object
          type: object
        verdicts:
          additionalProperties:
            properties:
              cause:
                type: string
              since:
                format: date-time
                type: string
              state:
                type: string
              suspect:
                type: boolean
              unproven:
                type: boolean
            type: object
          nullable: true
          type: object
        version:
          type: string
      type: object
    report.Update:
      properties:
        bytes:
          items:
            maximum: 1.8446744073709552e+19
            minimum: 0
            type: integer
          nullable: true
          type: array
        clock:
          format: date-time
          type: string
        drops:
          additionalProperties:
            maximum: 1.8446744073709552e+19
            minimum: 0
            type: integer
          nullable: true
          type: object
        load:
          format: double
          nullable: true
          type: number
        packets:
          items:
            maximum: 1.8446744073709552e+19
            minimum: 0
            type: integer
          nullable: true
          type: array
        report:
          nullable: true
          properties:
            addresses:
              items:
                type: string
              nullable: true
              type: array
            applied:
              properties:
                origin:
                  type: string
                sequence:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
              type: object
            clock:
              format: date-time
              type: string
            closed:
              items:
                properties:
                  backend:
                    type: string
                  flow:
                    properties:
                      client:
                        type: string
                      protocol:
                        type: string
                      vip:
                        type: string
                    type: object
                  heard:
                    format: date-time
                    type: string
                type: object
              nullable: true
              type: array
            diverged:
              type: string
            drift:
              additionalProperties:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              nullable: true
              type: object
            drops:
              additionalProperties:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              nullable: true
              type: object
            engines:
              items:
                type: string
              nullable: true
              type: array
            features:
              items:
                type: string
              nullable: true
              type: array
            lingering:
              type: boolean
            load:
              format: double
              nullable: true
              type: number
            name:
              type: string
            own_view:
              type: boolean
            peerless:
              type: boolean
            peers:
              items:
                properties:
                  address:
                    type: string
                  advertised:
                    type: integer
                  bfd:
                    type: string
                  bfd_failures:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  group:
                    type: string
                  interface:
                    type: string
                  problem:
                    type: string
                  received:
                    type: integer
                  state:
                    type: string
                type: object
              nullable: true
              type: array
            probes:
              properties:
                answering:
                  type: boolean
                sequence:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
                silent:
                  items:
                    type: string
                  nullable: true
                  type: array
                unanswered:
                  items:
                    type: string
                  nullable: true
                  type: array
              type: object
            problems:
              items:
                type: string
              nullable: true
              type: array
            receiving:
              items:
                type: string
              nullable: true
              type: array
            roles:
              items:
                type: string
              nullable: true
              type: array
            rules:
              additionalProperties:
                properties:
                  dropped:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  dropped_bytes:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  passed:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                type: object
              nullable: true
              type: object
            run:
              type: string
            serial:
              maximum: 1.8446744073709552e+19
              minimum: 0
              type: integer
            services:
              items:
                properties:
                  announced:
                    type: boolean
                  bytes:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  engine:
                    type: string
                  entries:
                    additionalProperties:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    nullable: true
                    type: object
                  entries_by_address:
                    additionalProperties:
                      maximum: 1.8446744073709552e+19
                      minimum: 0
                      type: integer
                    nullable: true
                    type: object
                  error:
                    type: string
                  name:
                    type: string
                  note:
                    type: string
                  old_entries:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  packets:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  stand_ins_for:
                    items:
                      type: string
                    nullable: true
                    type: array
                  trouble:
                    type: string
                  waited_for:
                    items:
                      properties:
                        backend:
                          type: string
                        flow:
                          properties:
                            client:
                              type: string
                            protocol:
                              type: string
                            vip:
                              type: string
                          type: object
                        heard:
                          format: date-time
                          type: string
                      type: object
                    nullable: true
                    type: array
                type: object
              nullable: true
              type: array
            sources:
              items:
                type: string
              nullable: true
              type: array
            synced:
              type: boolean
            usage:
              nullable: true
              properties:
                current:
                  additionalProperties:
                    maximum: 1.8446744073709552e+19
                    minimum: 0
                    type: integer
                  nullable: true
                  type: object
                other:
                  additionalProperties:
                    additionalProperties:
                      maximum: 4294967295
                      minimum: 0
                      type: integer
                    nullable: true
                    type: object
                  nullable: true
                  type: object
                services:
                  additionalProperties:
                    additionalProperties:
                      maximum: 4294967295
                      minimum: 0
                      type: integer
                    nullable: true
                    type: object
                  nullable: true
                  type: object
                settled:
                  maximum: 1.8446744073709552e+19
                  minimum: 0
                  type: integer
                strays:
                  additionalProperties:
                    additionalProperties:
                      maximum: 4294967295
                      minimum: 0
                      type: integer
                    nullable: true
                    type: object
                  nullable: true
                  type: object
              type: object
            verdicts:
              additionalProperties:
                properties:
                  cause:
                    type: string
                  since:
                    format: date-time
                    type: string
                  state:
                    type: string
                  suspect:
                    type: boolean
                  unproven:
                    type: boolean
                type: object
              nullable: true
              type: object
            version:
              type: string
          type: object
        rules:
          additionalProperties:
            properties:
              dropped:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              dropped_bytes:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
              passed:
                maximum: 1.8446744073709552e+19
                minimum: 0
                type: integer
            type: object
          nullable: true
          type: object
        serial:
          maximum: 1.8446744073709552e+19
          minimum: 0
          type: integer
      type: object
    site.Rule:
      properties:
        destinations:
          items:
            type: string
          nullable: true
          type: array
        expires:
          format: date-time
          type: string
        flags:
          type: string
        fragments:
          type: boolean
        max_length:
          maximum: 65535
          minimum: 0
          type: integer
        min_length:
          maximum: 65535
          minimum: 0
          type: integer
        name:
          type: string
        not_flags:
          type: string
        payload:
          properties:
            bytes:
              type: string
            mask:
              type: string
            offset:
              maximum: 65535
              minimum: 0
              type: integer
          type: object
        ports:
          items:
            properties:
              first:
                maximum: 65535
                minimum: 0
                type: integer
              last:
                maximum: 65535
                minimum: 0
                type: integer
            type: object
          nullable: true
          type: array
        protocol:
          type: string
        rate:
          maximum: 4294967295
          minimum: 0
          type: integer
        source_ports:
          items:
            properties:
              first:
                maximum: 65535
                minimum: 0
                type: integer
              last:
                maximum: 65535
                minimum: 0
                type: integer
            type: object
          nullable: true
          type: array
        sources:
          items:
            type: string
          nullable: true
          type: array
      type: object
    site.StageOverride:
      properties:
        canary:
          items:
            type: string
          nullable: true
          type: array
        service:
          type: string
        stage:
          type: string
      type: object
  securitySchemes:
    token:
      scheme: bearer
      type: http
info:
  description: x-roles lists the roles that may use a route. A client certificate
    can take the place of the token, and the conductor's socket needs neither. Later
    releases may add keys to any answer.
  title: Fairlead's conductor
  version: "1"
openapi: 3.0.3
paths:
  /:
    get:
      operationId: page
      parameters:
      - in: query
        name: service
        schema:
          type: string
      - in: query
        name: part
        schema:
          type: string
      - in: query
        name: q
        schema:
          type: string
      - in: query
        name: list
        schema:
          type: string
      - in: query
        name: page
        schema:
          type: string
      responses:
        "200":
          content:
            text/html: {}
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: The status page. It also takes the token as a browser's password.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /livez:
    get:
      operationId: live
      responses:
        "200":
          content:
            text/plain: {}
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Fails if only a restart can help.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /metrics:
    get:
      operationId: metrics
      responses:
        "200":
          content:
            text/plain: {}
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Metrics for Prometheus.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /readyz:
    get:
      operationId: ready
      responses:
        "200":
          content:
            text/plain: {}
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Passes once the conductor serves.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /v1/apply:
    post:
      operationId: apply
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.Proposal'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Replaces a part. If the guard refuses, the answer has refusals, and
        applied is false.
      x-roles:
      - owner
      - admin
  /v1/backend/add:
    post:
      operationId: addBackend
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.BackendRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Adds a backend to a service, or changes it. It is safe to repeat.
      x-roles:
      - owner
      - admin
  /v1/backend/remove:
    post:
      operationId: removeBackend
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.BackendRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Removes a backend from a service. It is safe to repeat.
      x-roles:
      - owner
      - admin
  /v1/drain:
    post:
      operationId: drain
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/decide.DrainRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/decide.DrainResult'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Starts a drain, or moves its deadline.
      x-roles:
      - owner
      - operator
      - admin
  /v1/export:
    get:
      operationId: export
      parameters:
      - in: query
        name: part
        schema:
          type: string
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Export'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: A part, as a services file.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /v1/filter:
    get:
      operationId: listRules
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Filter'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: The filter's rules, with their counters.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /v1/filter/add:
    post:
      operationId: addRule
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.AddRuleRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/site.Rule'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Adds a rule to the filter, or replaces one that was added.
      x-roles:
      - operator
      - admin
  /v1/filter/remove:
    post:
      operationId: removeRule
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.RemoveRuleRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/site.Rule'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Removes a rule that was added.
      x-roles:
      - operator
      - admin
  /v1/forget:
    post:
      operationId: forget
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.ForgetRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/decide.ForgetResult'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Stops waiting for a host that is gone, and drops its drains.
      x-roles:
      - owner
      - operator
      - admin
  /v1/history:
    get:
      operationId: history
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.History'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Who has changed what, newest first.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /v1/offer:
    post:
      operationId: offer
      parameters:
      - in: query
        name: agent
        schema:
          type: string
      - in: query
        name: view
        schema:
          type: string
      - in: query
        name: checksum
        schema:
          type: string
      - in: query
        name: sequence
        schema:
          type: string
      - in: query
        name: origin
        schema:
          type: string
      - in: query
        name: site
        schema:
          type: string
      - in: query
        name: wait
        schema:
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/controlplane.stored'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/controlplane.stored'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Offers an agent's snapshot to a conductor that has lost state, and
        answers as /v1/snapshot does.
      x-roles:
      - agent
      - admin
  /v1/part/apply:
    post:
      operationId: applyPart
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.Proposal'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: The same as /v1/apply, on a route that conductors without parts lack.
        Those would take the file for the whole site.
      x-roles:
      - owner
      - admin
  /v1/part/plan:
    post:
      operationId: planPart
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.Proposal'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: The same as /v1/plan, on a route that conductors without parts lack.
      x-roles:
      - owner
      - admin
  /v1/plan:
    post:
      operationId: plan
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.Proposal'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: What a services file would change.
      x-roles:
      - owner
      - admin
  /v1/progress:
    get:
      operationId: progress
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Progress'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: How far changes and drains have come.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /v1/rekey:
    post:
      operationId: rekey
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.RekeyRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/decide.RekeyResult'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Starts to change the site's hash key.
      x-roles:
      - admin
  /v1/report:
    post:
      operationId: report
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/report.Report'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/report.Receipt'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: An agent's state.
      x-roles:
      - agent
      - admin
  /v1/reports:
    get:
      operationId: reports
      responses:
        "101":
          description: Each line is a report.Update, and is answered by a report.Receipt.
            The conductor hangs up on one that it refuses; /v1/report says why.
        default:
          $ref: '#/components/responses/refusal'
      summary: Upgrades the connection to fairlead-lines, on which an agent sends
        each report as a line of JSON.
      x-roles:
      - agent
      - admin
  /v1/rollback:
    post:
      operationId: rollback
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/api.RollbackRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Applies an earlier revision of a part, by default the one before its
        last.
      x-roles:
      - owner
      - admin
  /v1/snapshot:
    get:
      operationId: snapshot
      parameters:
      - in: query
        name: agent
        schema:
          type: string
      - in: query
        name: view
        schema:
          type: string
      - in: query
        name: checksum
        schema:
          type: string
      - in: query
        name: sequence
        schema:
          type: string
      - in: query
        name: origin
        schema:
          type: string
      - in: query
        name: site
        schema:
          type: string
      - in: query
        name: wait
        schema:
          type: string
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/controlplane.stored'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: The snapshot, or what has changed in an agent's view. Status 204 says
        that nothing has; 409 and 428 ask for an offer.
      x-roles:
      - agent
      - admin
  /v1/stage:
    post:
      operationId: stage
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/site.StageOverride'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/decide.StageResult'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Says which balancers announce a service.
      x-roles:
      - owner
      - operator
      - admin
  /v1/stage/plan:
    post:
      operationId: planStage
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/site.StageOverride'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/decide.StageResult'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: What a change of stage would put at risk.
      x-roles:
      - owner
      - operator
      - admin
  /v1/status:
    get:
      operationId: status
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/api.Status'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: The site's services, backends and agents.
      x-roles:
      - viewer
      - owner
      - operator
      - admin
  /v1/undrain:
    post:
      operationId: undrain
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/decide.DrainRequest'
        required: true
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/decide.DrainResult'
          description: Done.
        default:
          $ref: '#/components/responses/refusal'
      summary: Lifts the drains that match.
      x-roles:
      - owner
      - operator
      - admin
security:
- token: []
